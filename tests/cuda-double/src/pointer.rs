//! What the driver can say about an address.

use crate::{
    In, Out, Outcome,
    codes::INVALID_VALUE,
    device::{self, initialised},
    export,
    memory::{self, Kind},
    pin,
    settings::SETTINGS,
    transfer::{DEVICE_MEMORY, HOST_MEMORY},
};

/// The default is the answer for an address that CUDA does not know.
#[derive(Default)]
struct Attributes {
    memory_type: u32,
    buffer_id: u64,
    ordinal: i32,
    legacy_ipc: bool,
    range_start: u64,
    range_size: usize,
    handle_types: u64,
}

impl Attributes {
    fn of(address: u64) -> Option<Self> {
        let Some(allocation) = memory::find(address, 1) else {
            let pin = pin::find(address as usize, 1)?;
            return Some(Self {
                memory_type: HOST_MEMORY,
                buffer_id: pin.id,
                ordinal: device::ordinal(pin.gpu).ok()?,
                range_start: pin.start as u64,
                range_size: pin.len,
                ..Self::default()
            });
        };
        let mut found = Self {
            memory_type: DEVICE_MEMORY,
            buffer_id: allocation.id,
            ordinal: device::ordinal(allocation.gpu).ok()?,
            legacy_ipc: matches!(allocation.kind, Kind::Plain(_)),
            range_start: allocation.base,
            range_size: allocation.backing.len,
            handle_types: 0,
        };
        if let Kind::Mapped(mapping) = &allocation.kind {
            (found.range_start, found.range_size) = (mapping.reservation.base, mapping.reservation.size);
            found.handle_types = mapping.chunk.handle_types.into();
            if SETTINGS.vmm_buffer_id == "reservation" {
                found.buffer_id = mapping.reservation.id;
            }
        }
        Some(found)
    }

    fn write(&self, attribute: u32, value: &Out<u8>) -> Outcome {
        const MEMORY_TYPE: u32 = 2;
        const BUFFER_ID: u32 = 7;
        const IS_MANAGED: u32 = 8;
        const DEVICE_ORDINAL: u32 = 9;
        const IS_LEGACY_IPC_CAPABLE: u32 = 10;
        const RANGE_START: u32 = 11;
        const RANGE_SIZE: u32 = 12;
        const ALLOWED_HANDLE_TYPES: u32 = 14;
        match attribute {
            MEMORY_TYPE => value.cast().set(self.memory_type),
            BUFFER_ID => value.cast().set(self.buffer_id),
            IS_MANAGED => value.cast().set(0u32),
            DEVICE_ORDINAL => value.cast().set(self.ordinal),
            IS_LEGACY_IPC_CAPABLE => value.cast().set(u32::from(self.legacy_ipc)),
            RANGE_START => value.cast().set(self.range_start),
            RANGE_SIZE => value.cast().set(self.range_size),
            ALLOWED_HANDLE_TYPES => value.cast().set(self.handle_types),
            _ => Err(INVALID_VALUE),
        }
    }
}

export! { initialised;
    fn cuPointerGetAttribute(value: Out<u8>, attribute: u32, address: u64) {
        Attributes::of(address).ok_or(INVALID_VALUE)?.write(attribute, &value)
    }

    fn cuPointerGetAttributes(count: u32, attributes: In<u32>, values: In<Out<u8>>, address: u64) {
        let (found, count) = (Attributes::of(address).unwrap_or_default(), count as usize);
        let mut wanted = attributes.slice(count)?.iter().zip(values.slice(count)?);
        wanted.try_for_each(|(&attribute, value)| found.write(attribute, value))
    }
}
