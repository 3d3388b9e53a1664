//! Initialisation and the list of GPUs. Inside the double a GPU is its physical index.

use std::{
    env,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use crate::{
    Out, Outcome,
    codes::{INVALID_DEVICE, INVALID_VALUE, NO_DEVICE, NOT_INITIALIZED, NOT_SUPPORTED, SYSTEM_NOT_READY},
    export, require,
    settings::SETTINGS,
    ungated,
};

pub const NAME: &str = "gpuferry test double";

/// The GPUs that this process sees, once it has initialised CUDA.
static VISIBLE: OnceLock<Vec<usize>> = OnceLock::new();
/// Comparing process ids instead would add system calls, which are slow in a sandbox, to every call.
static FORKED: AtomicBool = AtomicBool::new(false);

extern "C" fn note_fork() {
    FORKED.store(true, Ordering::SeqCst);
}

fn uuid(gpu: usize) -> u128 {
    0xd0b1_e000_0000_4000_8000_0000_0000_0000 + gpu as u128
}

pub fn uuid_text(gpu: usize) -> String {
    format!("GPU-d0b1e000-0000-4000-8000-{gpu:012x}")
}

pub fn pci_address(gpu: usize) -> String {
    let list = env::var("CUDA_DOUBLE_PCI").unwrap_or_default();
    list.split(',').nth(gpu).filter(|it| !it.is_empty()).map_or(format!("D0B1:{gpu:02X}:00.0"), String::from)
}

/// Like the driver, this stops at the first entry that names no GPU.
fn read_visible() -> Vec<usize> {
    let Ok(list) = env::var("CUDA_VISIBLE_DEVICES") else { return (0..SETTINGS.gpus).collect() };
    let find =
        |entry: &str| (0..SETTINGS.gpus).find(|&gpu| entry == gpu.to_string() || entry == uuid_text(gpu));
    list.split(',').map(str::trim).map_while(find).collect()
}

/// CUDA works only after `cuInit`, and not in a child forked after it.
fn visible() -> Outcome<&'static [usize]> {
    match VISIBLE.get() {
        Some(gpus) if !FORKED.load(Ordering::SeqCst) && !gpus.is_empty() => Ok(gpus),
        _ => Err(NOT_INITIALIZED),
    }
}

pub fn initialised() -> Outcome {
    visible().map(drop)
}

pub fn physical(ordinal: i32) -> Outcome<usize> {
    visible()?.get(ordinal as usize).copied().ok_or(INVALID_DEVICE)
}

pub fn ordinal(gpu: usize) -> Outcome<i32> {
    visible()?.iter().position(|&visible| visible == gpu).map(|index| index as i32).ok_or(INVALID_DEVICE)
}

/// Guards a call that older drivers lack.
pub fn needs_version(version: i32) -> Outcome {
    require(SETTINGS.version >= version, NOT_SUPPORTED)
}

/// A host with NVSwitch cannot start CUDA until its fabric manager runs, for which a file stands.
fn fabric_is_ready() -> bool {
    static FAILED: AtomicBool = AtomicBool::new(false);
    if SETTINGS.fabric_file.as_ref().is_some_and(|file| !file.exists()) {
        FAILED.store(true, Ordering::SeqCst);
        return false;
    }
    SETTINGS.init_retry == "works" || !FAILED.load(Ordering::SeqCst)
}

export! { ungated;
    fn cuInit(flags: u32) {
        require(flags == 0, INVALID_VALUE)?;
        require(VISIBLE.get().is_some() || fabric_is_ready(), SYSTEM_NOT_READY)?;
        let gpus = VISIBLE.get_or_init(|| {
            // SAFETY: the handler only stores to an atomic, which a forked child may do.
            unsafe { libc::pthread_atfork(None, None, Some(note_fork)) };
            read_visible()
        });
        if gpus.is_empty() { Err(NO_DEVICE) } else { initialised() }
    }

    fn cuDriverGetVersion(version: Out<i32>) {
        version.set(SETTINGS.version)
    }
}

export! { initialised;
    fn cuDeviceGetCount(count: Out<i32>) {
        count.set(visible()?.len() as i32)
    }

    fn cuDeviceGet(device: Out<i32>, ordinal: i32) {
        physical(ordinal)?;
        device.set(ordinal)
    }

    fn cuDeviceGetAttribute(value: Out<i32>, attribute: u32, device: i32) {
        const VIRTUAL_MEMORY: u32 = 102;
        const DESCRIPTOR_HANDLES: u32 = 103;
        const RDMA_WITH_VIRTUAL_MEMORY: u32 = 110;
        const FABRIC_HANDLES: u32 = 128;
        physical(device)?;
        match attribute {
            VIRTUAL_MEMORY | DESCRIPTOR_HANDLES | RDMA_WITH_VIRTUAL_MEMORY => value.set(1),
            FABRIC_HANDLES => value.set(0),
            _ => Err(INVALID_VALUE),
        }
    }

    fn cuDeviceGetName(name: Out<u8>, capacity: i32, device: i32) {
        physical(device)?;
        name.set_text(NAME, capacity as usize)
    }

    fn cuDeviceGetPCIBusId(address: Out<u8>, capacity: i32, device: i32) {
        address.set_text(&pci_address(physical(device)?), capacity as usize)
    }

    fn cuDeviceGetUuid_v2(bytes: Out<[u8; 16]>, device: i32) {
        bytes.set(uuid(physical(device)?).to_be_bytes())
    }
}
