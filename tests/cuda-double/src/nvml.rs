//! NVML's list of GPUs, which ignores `CUDA_VISIBLE_DEVICES`. A device handle is its index plus one.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{Out, Outcome, device, export, settings::SETTINGS, ungated};

const UNINITIALIZED: u32 = 1;
const INVALID_ARGUMENT: u32 = 2;
const NOT_SUPPORTED: u32 = 3;

static USERS: AtomicUsize = AtomicUsize::new(0);

fn initialised() -> Outcome {
    if USERS.load(Ordering::SeqCst) == 0 { Err(UNINITIALIZED) } else { Ok(()) }
}

fn gpu(handle: usize) -> Outcome<usize> {
    handle.checked_sub(1).filter(|&gpu| gpu < SETTINGS.gpus).ok_or(INVALID_ARGUMENT)
}

export! { ungated;
    fn nvmlInit_v2() {
        USERS.fetch_add(1, Ordering::SeqCst);
        Ok(())
    }
}

export! { initialised;
    fn nvmlShutdown() {
        USERS.fetch_sub(1, Ordering::SeqCst);
        Ok(())
    }

    fn nvmlSystemGetDriverVersion(text: Out<u8>, capacity: u32) {
        text.set_text("535.0.0", capacity as usize)
    }

    fn nvmlDeviceGetCount_v2(count: Out<u32>) {
        count.set(SETTINGS.gpus as u32)
    }

    fn nvmlDeviceGetHandleByIndex_v2(index: u32, handle: Out<usize>) {
        handle.set(gpu(index as usize + 1)? + 1)
    }

    fn nvmlDeviceGetUUID(handle: usize, text: Out<u8>, capacity: u32) {
        text.set_text(&device::uuid_text(gpu(handle)?), capacity as usize)
    }

    fn nvmlDeviceGetUtilizationRates(handle: usize, busy: Out<[u32; 2]>) {
        busy.set([40 + gpu(handle)? as u32, 7])
    }

    fn nvmlDeviceGetMemoryInfo_v2(handle: usize, memory: Out<[u64; 5]>) {
        // After the version: total, reserved, free and used.
        gpu(handle)?;
        memory.set([0, 16 << 30, 0, 15 << 30, 1 << 30])
    }

    fn nvmlDeviceGetPowerUsage(handle: usize, milliwatts: Out<u32>) {
        if gpu(handle)? % 2 == 0 { milliwatts.set(123_500) } else { Err(NOT_SUPPORTED) }
    }

    fn nvmlDeviceGetPcieThroughput(handle: usize, receive: u32, kilobytes: Out<u32>) {
        gpu(handle)?;
        std::thread::sleep(std::time::Duration::from_millis(20));
        kilobytes.set(if receive == 1 { 2_000_000 } else { 1_000 })
    }

    fn nvmlDeviceGetName(handle: usize, text: Out<u8>, capacity: u32) {
        gpu(handle)?;
        text.set_text(device::NAME, capacity as usize)
    }
}
