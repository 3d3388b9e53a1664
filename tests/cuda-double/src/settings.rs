//! What the environment asks for: delays, faults, and the answers that vary between hosts.

use std::{env, path::PathBuf, str::FromStr, sync::LazyLock, time::Duration};

use parking_lot::Mutex;
use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::{Code, violation};

pub struct Settings {
    pub gpus: usize,
    pub version: i32,
    pub gds: &'static str,
    pub imports: &'static str,
    pub free_imported: &'static str,
    pub vmm_buffer_id: &'static str,
    pub init_retry: &'static str,
    pub corrupt: &'static str,
    pub fabric_file: Option<PathBuf>,
    pub call_log: Option<PathBuf>,
    pub call_delay: Duration,
    pub context_delay: Duration,
    pub import_delay: Duration,
    pub cufile_delay: Duration,
    pub landing_delay: Duration,
    pub copy_per_mib: Duration,
    pub cufile_per_mib: Duration,
    pub pin_per_mib: Duration,
    pub faults: Vec<(String, f64, Code)>,
    random: Mutex<StdRng>,
}

fn parse<T: FromStr>(text: &str) -> T {
    text.parse().unwrap_or_else(|_| violation(&format!("cannot understand the setting {text:?}")))
}

fn setting<T: FromStr>(name: &str, default: &str) -> T {
    parse(&env::var(format!("CUDA_DOUBLE_{name}")).unwrap_or(default.into()))
}

fn microseconds(name: &str, default: &str) -> Duration {
    Duration::from_micros(setting(name, default))
}

/// One of some words, of which the first is the default.
fn choice(name: &str, words: &[&'static str]) -> &'static str {
    let given: String = setting(name, words[0]);
    let found = words.iter().find(|word| **word == given);
    found.unwrap_or_else(|| violation(&format!("CUDA_DOUBLE_{name} takes one of {words:?}")))
}

fn path(name: &str) -> Option<PathBuf> {
    env::var_os(format!("CUDA_DOUBLE_{name}")).filter(|path| !path.is_empty()).map(PathBuf::from)
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    let fault = |text: &str| match text.split(':').collect::<Vec<_>>()[..] {
        [call, chance, code] => (call.to_owned(), parse(chance), parse(code)),
        _ => violation("CUDA_DOUBLE_FAULTS takes CALL:CHANCE:CODE,..."),
    };
    Settings {
        gpus: setting("GPUS", "1"),
        version: setting("VERSION", "13000"),
        gds: choice("GDS", &["real", "compat", "no-mount", "hang"]),
        imports: choice("IMPORTS", &["same-user", "any", "no-legacy", "none"]),
        free_imported: choice("FREE_IMPORTED", &["abort", "linger"]),
        vmm_buffer_id: choice("VMM_BUFFER_ID", &["reservation", "chunk"]),
        init_retry: choice("INIT_RETRY", &["never", "works"]),
        corrupt: choice("CORRUPT", &["", "cufile", "h2d", "d2h"]),
        fabric_file: path("FABRIC_FILE"),
        call_log: path("CALL_LOG"),
        call_delay: microseconds("CALL_US", "2"),
        context_delay: microseconds("CONTEXT_US", "0"),
        import_delay: microseconds("IMPORT_US", "2000"),
        cufile_delay: microseconds("CUFILE_US", "200"),
        landing_delay: microseconds("LANDING_US", "200000"),
        copy_per_mib: microseconds("COPY_US", "100"),
        cufile_per_mib: microseconds("CUFILE_MIB_US", "0"),
        pin_per_mib: microseconds("PIN_US", "0"),
        faults: setting::<String>("FAULTS", "").split_terminator(',').map(fault).collect(),
        random: Mutex::new(StdRng::seed_from_u64(setting("SEED", "0"))),
    }
});

/// A seeded number from 0 up to 1.
pub fn random() -> f64 {
    SETTINGS.random.lock().random()
}
