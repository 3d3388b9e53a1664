//! GPUs as `nvidia-smi` numbers them. Asking NVML does not initialise CUDA.

use nvml_wrapper::Nvml;

use crate::{Error, Result, Uuid};

/// Every GPU's UUID, in `nvidia-smi`'s order. `None` stands for a GPU that does not answer.
pub fn uuids() -> Result<Vec<Option<Uuid>>> {
    let unusable = |error| Error::NoDriver(format!("NVML (libnvidia-ml.so.1) does not work: {error}"));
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
