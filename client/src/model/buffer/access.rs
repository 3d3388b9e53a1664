//! Access to a buffer's bytes from this process, checked so that it never races with a transfer.

use std::{
    ops::{Deref, DerefMut},
    ptr::NonNull,
    slice,
};

use gpuferry_gpu::Context;

use super::Buffer;
use crate::model::{Error, Result, error};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Use {
    /// This process reads it.
    Reading,
    /// This process writes it.
    Writing,
    /// A transfer writes it to a file.
    Source,
    /// A transfer fills it from a file.
    Destination,
}

/// Reserves a whole buffer for one kind of use, until it is dropped.
pub(crate) struct Claim(Buffer, Use);

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.0.claims.lock()[self.1 as usize] -= 1;
    }
}

impl Buffer {
    /// Fails if a conflicting claim is held. Transfers never conflict, since they may use different ranges.
    pub(crate) fn claim(&self, usage: Use) -> Result<Claim> {
        let conflicts: &[Use] = match usage {
            Use::Reading => &[Use::Writing, Use::Destination],
            Use::Writing => &[Use::Reading, Use::Writing, Use::Source, Use::Destination],
            Use::Source => &[Use::Writing],
            Use::Destination => &[Use::Reading, Use::Writing],
        };
        let mut claims = self.0.claims.lock();
        match conflicts.iter().find(|&&other| claims[other as usize] > 0) {
            Some(Use::Reading | Use::Writing) => {
                Err(error!(EBUSY, "the buffer is borrowed; drop its guard first"))
            }
            Some(_) => Err(error!(EBUSY, "a transfer is using the buffer; wait for it first")),
            None => {
                claims[usage as usize] += 1;
                Ok(Claim(self.clone(), usage))
            }
        }
    }

    /// Borrows a host buffer's bytes. Fails while a read is filling it.
    pub fn bytes(&self) -> Result<Bytes> {
        self.claim_on_host(Use::Reading).map(Bytes)
    }

    /// Borrows a host buffer's bytes to change them. Fails while any transfer uses it.
    pub fn bytes_mut(&self) -> Result<BytesMut> {
        self.claim_on_host(Use::Writing).map(|claim| BytesMut(Bytes(claim)))
    }

    /// Copies bytes into it, on the host or a GPU. Fails while any transfer uses it.
    pub fn copy_from(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.copy(Use::Writing, offset, bytes.as_ptr() as u64, bytes.len())
    }

    /// Copies bytes out of it, on the host or a GPU. Fails while a read is filling it.
    pub fn copy_to(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.copy(Use::Reading, offset, bytes.as_mut_ptr() as u64, bytes.len())
    }

    fn copy(&self, usage: Use, offset: usize, host: u64, len: usize) -> Result<()> {
        self.slice(offset, len).check()?;
        let _claim = self.claim(usage)?;
        if len == 0 {
            return Ok(());
        }
        self.storage().gpu().map(Context::synchronize).transpose()?;
        // SAFETY: the range is checked and claimed, and the caller's slice is borrowed for the call.
        unsafe { self.storage().copy(usage == Use::Writing, offset, host, len) }
    }

    fn claim_on_host(&self, usage: Use) -> Result<Claim> {
        match self.storage().gpu() {
            Some(_) => Err(Error::invalid("GPU memory cannot be borrowed; use copy_to or copy_from")),
            None => self.claim(usage),
        }
    }
}

/// A host buffer's bytes. While this lives, reads into the buffer are refused.
pub struct Bytes(Claim);

/// A host buffer's bytes, to change. While this lives, transfers of the buffer are refused.
pub struct BytesMut(Bytes);

impl Bytes {
    fn start(&self) -> *mut u8 {
        NonNull::new(self.0.0.address() as *mut u8).unwrap_or(NonNull::dangling()).as_ptr()
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the claim keeps the host memory alive, and keeps others from writing it.
        unsafe { slice::from_raw_parts(self.start(), self.0.0.len()) }
    }
}

impl Deref for BytesMut {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for BytesMut {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the claim keeps the host memory alive, and is the only one.
        unsafe { slice::from_raw_parts_mut(self.0.start(), self.0.len()) }
    }
}
