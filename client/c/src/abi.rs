//! The constants of `gpuferry.h`, and the client's values that they stand for.

use std::ffi::c_int;

use gpuferry_client::{Direction, Priority, WriteMode};

use crate::error::{Result, invalid};

pub const FAIL_ON_FALLBACK: u64 = 1;
pub const HOST: u32 = 0;
pub const GPU: u32 = 1;
pub const PENDING: c_int = 1;
pub const ALL_STREAMS: usize = usize::MAX;

// The header numbers the next three sets of constants as the protocol does.

pub fn direction(number: u32) -> Result<Direction> {
    named("direction", number, "GPUFERRY_READ or GPUFERRY_WRITE")
}

pub fn priority(number: u32) -> Result<Priority> {
    named("priority", number, "GPUFERRY_NORMAL, GPUFERRY_URGENT or GPUFERRY_BULK")
}

pub fn mode(number: u32, direction: Direction) -> Result<WriteMode> {
    let mode = named("mode", number, "GPUFERRY_IN_PLACE, GPUFERRY_SYNC or GPUFERRY_ATOMIC")?;
    if direction == Direction::Read && mode != WriteMode::InPlace {
        return Err(invalid!("a read has no mode; set direction to GPUFERRY_WRITE, or leave mode 0"));
    }
    Ok(mode)
}

fn named<T: TryFrom<i32>>(field: &str, number: u32, choices: &str) -> Result<T> {
    T::try_from(number.cast_signed()).map_err(|_| invalid!("{field} is {number}; set it to {choices}"))
}
