//! Registered host memory.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
};

use parking_lot::Mutex;

use crate::{
    Out, Outcome, capture, clock,
    codes::{HOST_MEMORY_ALREADY_REGISTERED, HOST_MEMORY_NOT_REGISTERED, INVALID_VALUE},
    context::current,
    export,
    log::log,
    memory, require,
    settings::SETTINGS,
    violation,
};

pub struct Pin {
    pub gpu: usize,
    pub start: usize,
    pub len: usize,
    pub id: u64,
    gone: AtomicBool,
}

static PINS: Mutex<BTreeMap<usize, Arc<Pin>>> = Mutex::new(BTreeMap::new());

impl Pin {
    /// Queued work calls this before it touches the memory.
    pub fn check_still_registered(&self, work: &str) {
        if self.gone.load(Ordering::SeqCst) {
            violation(&format!("host memory was unregistered under a queued {work}"));
        }
    }
}

/// The registered region that holds a whole host range.
pub fn find(address: usize, len: usize) -> Option<Arc<Pin>> {
    let pins = PINS.lock();
    let (start, pin) = pins.range(..=address).next_back()?;
    (address.checked_add(len)? <= start + pin.len).then(|| pin.clone())
}

pub fn destroy_all(gpu: usize) {
    PINS.lock().retain(|_, pin| pin.gpu != gpu);
}

fn register(start: usize, len: usize) -> Outcome {
    let (gpu, end) = (current()?, start.checked_add(len).ok_or(INVALID_VALUE)?);
    require(start != 0 && len != 0, INVALID_VALUE)?;
    thread::sleep(clock::time_for(len, SETTINGS.pin_per_mib));
    let mut pins = PINS.lock();
    let overlaps = pins.range(..end).next_back().is_some_and(|(_, pin)| pin.start + pin.len > start);
    require(!overlaps, HOST_MEMORY_ALREADY_REGISTERED)?;
    pins.insert(start, Arc::new(Pin { gpu, start, len, id: memory::new_id(), gone: false.into() }));
    log("host-registered", gpu);
    Ok(())
}

export! { current, capture::unsafe_call;
    fn cuMemHostRegister_v2(address: usize, len: usize, _flags: u32) {
        register(address, len)
    }

    fn cuMemHostUnregister(address: usize) {
        PINS.lock().remove(&address).ok_or(HOST_MEMORY_NOT_REGISTERED)?.gone.store(true, Ordering::SeqCst);
        Ok(())
    }
}

export! { current;
    fn cuMemHostGetFlags(flags: Out<u32>, address: usize) {
        find(address, 1).ok_or(INVALID_VALUE)?;
        flags.set(0)
    }

    fn cuMemHostGetDevicePointer_v2(on_device: Out<u64>, address: usize, flags: u32) {
        require(flags == 0 && find(address, 1).is_some(), INVALID_VALUE)?;
        on_device.set(address as u64)
    }
}
