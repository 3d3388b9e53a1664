//! Counts the rounds of samples, in each of which the tools print one row for each entity.

use std::collections::HashMap;

use super::fault::Fault;

/// A cap on distinct entities, above what any host has, so that a corrupt log cannot fill memory.
pub const MAX_ENTITIES: usize = 4096;

#[derive(Default)]
pub struct Rounds {
    /// The round in which each entity was last seen.
    seen: HashMap<String, u64>,
    /// The entity that starts a round. It does so even if the round before lacks its row.
    first: String,
    round: u64,
}

impl Rounds {
    /// Returns the round of the next row, which is this entity's.
    pub fn count(&mut self, entity: &str) -> Result<u64, Fault> {
        let known = self.seen.len();
        match self.seen.get_mut(entity) {
            Some(round) => {
                self.round += u64::from(*round == self.round || entity == self.first);
                *round = self.round;
            }
            None if known >= MAX_ENTITIES => return Err(Fault::Entities(MAX_ENTITIES)),
            None => drop(self.seen.insert(entity.into(), self.round)),
        }
        if known == 0 {
            self.first = entity.into();
        }
        Ok(self.round)
    }
}
