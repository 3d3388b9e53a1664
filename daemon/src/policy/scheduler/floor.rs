//! Finds how far the caps can be lowered for a shallow job's sake before the drive slows down.
//!
//! A job with a shallow queue gets an equal share only if the others keep as little in flight. One drive is still at
//! its full speed then, and another runs at half of it, so this is measured. Now and then the floor under the caps is
//! raised to its highest, to see what the drive can do. In between, it sinks for as long as the drive keeps that
//! speed. It rises faster than it sinks, so on a drive whose speed is unsteady it stays high.

/// As shares of the highest floor.
const HIGHEST: f64 = 1.0;
const LOWEST: f64 = 1.0 / 64.0;

/// Of each `CYCLE` samples, the first `TRIAL` are taken at the highest floor.
const CYCLE: u32 = 80;
const TRIAL: u32 = 4;

pub struct Floor {
    level: f64,
    /// The mean of the samples of the last trial.
    full_speed: f64,
    samples: u32,
}

impl Default for Floor {
    fn default() -> Self {
        Self { level: HIGHEST, full_speed: 0.0, samples: 0 }
    }
}

impl Floor {
    /// As a share of the highest floor.
    pub fn level(&self) -> f64 {
        if self.samples < TRIAL { HIGHEST } else { self.level }
    }

    /// Takes a sample of the drive's speed, in any unit.
    pub fn add_sample(&mut self, speed: f64) {
        if self.samples < TRIAL {
            self.full_speed += (speed - self.full_speed) / f64::from(self.samples + 1);
        } else {
            let factor = if speed < 0.97 * self.full_speed { 1.6 } else { 0.85 };
            self.level = (self.level * factor).clamp(LOWEST, HIGHEST);
        }
        self.samples = (self.samples + 1) % CYCLE;
    }
}
