//! Allocations, their addresses and their attributes.

use cudarc::driver::sys::{CUpointer_attribute::*, CUresult::*, *};

use crate::{child::*, driver::*};

#[test]
fn the_host_faults_on_a_device_pointer() {
    dies(libc::SIGSEGV, "", || _ = unsafe { (allocate(MIB) as *const u8).read_volatile() });
}

#[test]
fn a_freed_address_comes_back_with_a_new_identity() {
    passes(&[], || {
        let [first, second] = [(); 2].map(|()| {
            let (address, mut handle) = (allocate(2 * MIB), CUipcMemHandle { reserved: [0; 64] });
            ok(unsafe { cuIpcGetMemHandle(&mut handle, address) });
            assert_eq!(first_byte(address), 0xcd);
            ok(write(address, &[1]));
            let id = buffer_id(address + 5);
            ok(unsafe { cuMemFree_v2(address) });
            assert_eq!(write(address, &[1]), CUDA_ERROR_INVALID_VALUE);
            (address, id, handle.reserved)
        });
        assert!(first.0 == second.0 && first.1 != second.1 && first.2 != second.2);
    });
}

#[test]
fn attributes_are_written_at_their_own_width_and_are_zero_for_other_memory() {
    passes(&[], || unsafe {
        const UNTOUCHED: u64 = u64::MAX << 32;
        let mut wanted = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
            CU_POINTER_ATTRIBUTE_BUFFER_ID,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
        ];
        let mut ask = |address| {
            let mut values = [u64::MAX; 7];
            let mut places = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
            ok(cuPointerGetAttributes(7, wanted.as_mut_ptr(), places.as_mut_ptr(), address));
            values
        };
        let (device, ordinary) = (allocate(MIB), (&raw const *Box::leak(Box::new(0))) as u64);
        assert_eq!(
            ask(device + 9),
            [UNTOUCHED + 2, UNTOUCHED, UNTOUCHED + 1, buffer_id(device), device, MIB as u64, 0]
        );
        assert_eq!(ask(ordinary), [UNTOUCHED, UNTOUCHED, UNTOUCHED, 0, 0, 0, 0]);
        assert_eq!(attribute(pinned(0) as u64, CU_POINTER_ATTRIBUTE_MEMORY_TYPE), 1);
        let mut value = 0u64;
        assert_eq!(
            cuPointerGetAttribute((&raw mut value).cast(), CU_POINTER_ATTRIBUTE_BUFFER_ID, ordinary),
            CUDA_ERROR_INVALID_VALUE
        );
    });
}
