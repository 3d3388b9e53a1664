//! GPUs as `nvidia-smi` numbers them, and their counters. Asking NVML does not initialise CUDA.

use nvml_wrapper::{Nvml, enum_wrappers::device::PcieUtilCounter, error::NvmlError};

use crate::{Error, Result, Uuid};

fn unusable(error: NvmlError) -> Error {
    Error::NoDriver(format!("NVML (libnvidia-ml.so.1) does not work: {error}"))
}

/// Reads GPUs' counters.
pub struct Sampler(Nvml);

impl Sampler {
    /// Also returns how many GPUs there are.
    pub fn new() -> Result<(Self, u32)> {
        let nvml = Nvml::init().map_err(unusable)?;
        let count = nvml.device_count().map_err(unusable)?;
        Ok((Self(nvml), count))
    }

    /// Each counter that a GPU has, by its name and unit. The two PCIe rates block for 20 ms each.
    pub fn sample(&self, index: u32) -> Vec<(&'static str, f64)> {
        let Ok(gpu) = self.0.device_by_index(index) else { return Vec::new() };
        let busy = gpu.utilization_rates().ok();
        let pcie = |counter| gpu.pcie_throughput(counter).ok().map(|kilobytes| f64::from(kilobytes) / 1e3);
        let all = [
            ("kernels busy (%)", busy.as_ref().map(|it| it.gpu.into())),
            ("memory busy (%)", busy.as_ref().map(|it| it.memory.into())),
            ("memory used (MiB)", gpu.memory_info().ok().map(|it| (it.used >> 20) as f64)),
            ("power (W)", gpu.power_usage().ok().map(|milliwatts| f64::from(milliwatts) / 1e3)),
            ("PCIe in (MB/s)", pcie(PcieUtilCounter::Receive)),
            ("PCIe out (MB/s)", pcie(PcieUtilCounter::Send)),
        ];
        all.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }
}

/// Every GPU's UUID, in `nvidia-smi`'s order. `None` stands for a GPU that does not answer.
pub fn uuids() -> Result<Vec<Option<Uuid>>> {
    let nvml = Nvml::init().map_err(unusable)?;
    let uuid = |index| nvml.device_by_index(index).ok()?.uuid().ok()?.parse().ok();
    Ok((0..nvml.device_count().map_err(unusable)?).map(uuid).collect())
}

/// The GPU that `nvidia-smi` shows under this number.
pub fn uuid_by_index(ordinal: u32) -> Result<Uuid> {
    let uuids = uuids()?;
    let count = uuids.len() as u32;
    uuids.get(ordinal as usize).copied().flatten().ok_or(Error::UnknownOrdinal { ordinal, count })
}
