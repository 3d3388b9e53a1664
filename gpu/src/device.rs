//! Finding GPUs. Ordinals differ between processes, so a GPU's identity is its UUID.

use std::{ffi::CStr, path::Path, sync::OnceLock};

use cudarc::driver::sys::{CUdevice, CUuuid};

use crate::driver::{Driver, cuda};
use crate::{Error, Result, Uuid};

/// The newest CUDA that the driver supports, such as "12.8".
pub fn driver_version() -> Result<String> {
    let (driver, mut version) = (Driver::get()?, 0);
    // SAFETY: only fills in the local.
    unsafe { cuda!(driver, cuDriverGetVersion(&mut version)) }?;
    Ok(format!("{}.{}", version / 1000, version % 1000 / 10))
}

/// The toolkit's stub, if the loader found that ahead of the driver that is in use.
pub fn passed_over_stub() -> Option<&'static Path> {
    Driver::get().ok()?.stub.as_deref()
}

/// A GPU that this process can see.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Gpu {
    pub(crate) device: CUdevice,
    ordinal: u32,
    uuid: Uuid,
}

impl Gpu {
    /// Every visible GPU, in this process's CUDA order.
    pub fn all() -> Result<Vec<Self>> {
        Self::visible().map(Vec::from)
    }

    fn visible() -> Result<&'static [Self]> {
        static VISIBLE: OnceLock<Vec<Gpu>> = OnceLock::new();
        if let Some(gpus) = VISIBLE.get() {
            return Ok(gpus);
        }
        let gpus = (0..Self::count()?).map(Self::query).collect::<Result<_>>()?;
        Ok(VISIBLE.get_or_init(|| gpus))
    }

    /// The GPU that CUDA numbers so in this process, after `CUDA_VISIBLE_DEVICES`.
    pub fn by_ordinal(ordinal: u32) -> Result<Self> {
        let gpus = Self::visible()?;
        gpus.get(ordinal as usize).copied().ok_or(Error::UnknownOrdinal { ordinal, count: gpus.len() as u32 })
    }

    fn query(ordinal: u32) -> Result<Self> {
        let driver = Driver::get()?;
        let (mut device, mut uuid) = (0, CUuuid { bytes: [0; 16] });
        // SAFETY: both calls only fill in the locals given.
        unsafe {
            cuda!(driver, cuDeviceGet(&mut device, ordinal as i32))?;
            cuda!(driver, cuDeviceGetUuid_v2(&mut uuid, device))?;
        }
        Ok(Self {
            device,
            ordinal,
            uuid: Uuid(u128::from_be_bytes(uuid.bytes.map(|byte| byte.to_ne_bytes()[0]))),
        })
    }

    /// The GPU with this UUID.
    pub fn by_uuid(uuid: Uuid) -> Result<Self> {
        Self::visible()?.iter().copied().find(|gpu| gpu.uuid == uuid).ok_or(Error::UnknownUuid(uuid))
    }

    /// The number that CUDA gives it in this process.
    pub fn ordinal(&self) -> u32 {
        self.ordinal
    }

    /// Its identity across processes.
    pub fn uuid(&self) -> Uuid {
        self.uuid
    }

    /// Its model.
    pub fn name(&self) -> Result<String> {
        let driver = Driver::get()?;
        let mut name = [0u8; 256];
        // SAFETY: the driver writes at most the given length, which leaves the last zero in place.
        unsafe { cuda!(driver, cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.device)) }?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// Its PCI address, such as `0000:3B:00.0`.
    pub fn pci_address(&self) -> Result<String> {
        let driver = Driver::get()?;
        let mut address = [0u8; 32];
        // SAFETY: the driver writes at most the given length, which leaves the last zero in place.
        unsafe { cuda!(driver, cuDeviceGetPCIBusId(address.as_mut_ptr().cast(), 31, self.device)) }?;
        Ok(CStr::from_bytes_until_nul(&address).unwrap_or_default().to_string_lossy().into_owned())
    }

    fn count() -> Result<u32> {
        let driver = Driver::get()?;
        let mut count = 0;
        // SAFETY: only fills in the local.
        unsafe { cuda!(driver, cuDeviceGetCount(&mut count)) }?;
        Ok(count as u32)
    }
}
