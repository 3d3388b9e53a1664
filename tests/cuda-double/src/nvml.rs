//! NVML's list of GPUs, which ignores `CUDA_VISIBLE_DEVICES`. A device handle is its index plus one.

use std::{
    ffi::{CStr, c_char},
    sync::atomic::{AtomicUsize, Ordering},
};

use crate::{Out, Outcome, device, export, require, settings::SETTINGS, ungated};

const UNINITIALIZED: u32 = 1;
const INVALID_ARGUMENT: u32 = 2;
const NOT_SUPPORTED: u32 = 3;
const NOT_FOUND: u32 = 6;

static USERS: AtomicUsize = AtomicUsize::new(0);

fn initialised() -> Outcome {
    if USERS.load(Ordering::SeqCst) == 0 { Err(UNINITIALIZED) } else { Ok(()) }
}

fn gpu(handle: usize) -> Outcome<usize> {
    handle.checked_sub(1).filter(|&gpu| gpu < SETTINGS.gpus).ok_or(INVALID_ARGUMENT)
}

/// The domain, bus and device of a PCI address, however many digits each is written with.
fn pci_numbers(address: &str) -> Vec<Option<u32>> {
    address.split([':', '.']).take(3).map(|part| u32::from_str_radix(part, 16).ok()).collect()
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

    fn nvmlDeviceGetHandleByPciBusId_v2(address: *const c_char, handle: Out<usize>) {
        require(!address.is_null(), INVALID_ARGUMENT)?;
        // SAFETY: the caller passes a C string.
        let wanted = pci_numbers(&unsafe { CStr::from_ptr(address) }.to_string_lossy());
        let found = (0..SETTINGS.gpus).find(|&gpu| pci_numbers(&device::pci_address(gpu)) == wanted);
        handle.set(found.ok_or(NOT_FOUND)? + 1)
    }

    fn nvmlSystemGetCudaDriverVersion_v2(version: Out<i32>) {
        version.set(SETTINGS.version)
    }

    fn nvmlDeviceGetGpuFabricInfoV(handle: usize, fabric: Out<[u32; 8]>) {
        // The last of these words holds the state, and zero means that the GPU has no fabric.
        gpu(handle)?;
        fabric.set([0; 8])
    }

    fn nvmlDeviceGetNvLinkRemoteDeviceType(handle: usize, _link: u32, _kind: Out<u32>) {
        gpu(handle).and(Err(NOT_SUPPORTED))
    }

    fn nvmlDeviceGetNvLinkRemotePciInfo_v2(handle: usize, _link: u32, _address: Out<u8>) {
        gpu(handle).and(Err(NOT_SUPPORTED))
    }

    fn nvmlDeviceGetComputeRunningProcesses(handle: usize, count: Out<u32>, _processes: Out<u8>) {
        gpu(handle)?;
        count.set(0)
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
