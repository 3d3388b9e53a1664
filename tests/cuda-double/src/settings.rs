//! What the environment asks for: delays, faults and a log.

use std::{env, fs::OpenOptions, io::Write, str::FromStr, sync::LazyLock, time::Duration};

use parking_lot::Mutex;
use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::{Code, Outcome, violation};

pub struct Settings {
    pub gpus: usize,
    pub gds: String,
    pub copy_delay: Duration,
    pub import_delay: Duration,
    pub cufile_delay: Duration,
    pub landing_delay: Duration,
    faults: Vec<(String, f64, Code)>,
    random: Mutex<StdRng>,
}

fn parse<T: FromStr>(text: &str) -> T {
    text.parse().unwrap_or_else(|_| violation(&format!("cannot understand the setting {text:?}")))
}

fn setting<T: FromStr>(name: &str, default: &str) -> T {
    parse(&env::var(format!("CUDA_DOUBLE_{name}")).unwrap_or(default.into()))
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    let fault = |text: &str| match text.split(':').collect::<Vec<_>>()[..] {
        [call, chance, code] => (call.to_owned(), parse(chance), parse(code)),
        _ => violation("CUDA_DOUBLE_FAULTS takes CALL:CHANCE:CODE,..."),
    };
    Settings {
        gpus: setting("GPUS", "1"),
        gds: setting("GDS", "real"),
        copy_delay: Duration::from_micros(setting("COPY_US", "100")),
        import_delay: Duration::from_micros(setting("IMPORT_US", "2000")),
        cufile_delay: Duration::from_micros(setting("CUFILE_US", "200")),
        landing_delay: Duration::from_micros(setting("LANDING_US", "200000")),
        faults: setting::<String>("FAULTS", "").split_terminator(',').map(fault).collect(),
        random: Mutex::new(StdRng::seed_from_u64(setting("SEED", "0"))),
    }
});

/// A seeded number from 0 up to 1.
pub fn random() -> f64 {
    SETTINGS.random.lock().random()
}

pub fn injected_fault(call: &str) -> Outcome {
    match SETTINGS.faults.iter().find(|(name, chance, _)| name == call && random() < *chance) {
        Some(&(_, _, code)) => Err(crate::context::note_failure(code)),
        None => Ok(()),
    }
}

/// Appends "PID EVENT GPU" to the file that `CUDA_DOUBLE_LOG` names.
pub fn log(event: &str, gpu: usize) {
    if let Some(path) = env::var_os("CUDA_DOUBLE_LOG") {
        let line = format!("{} {event} {gpu}\n", std::process::id());
        let file = OpenOptions::new().append(true).create(true).open(path);
        if file.and_then(|mut file| file.write_all(line.as_bytes())).is_err() {
            violation("cannot write to CUDA_DOUBLE_LOG");
        }
    }
}
