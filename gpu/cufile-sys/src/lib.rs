//! Raw bindings to the cuFile calls that gpuferry uses. `./regenerate` rewrites them.
//!
//! The library is loaded at run time, so nothing links against it. The published `cufile-sys` cannot
//! serve: it links hard and declares the 8-byte status as 4 bytes.
//!
//! The methods of [`CuFile`] panic on a missing symbol: check [`CuFile::missing_call`] first.

#[allow(non_camel_case_types, non_snake_case, clippy::missing_safety_doc, clippy::undocumented_unsafe_blocks)]
mod bindings;
pub use bindings::*;

/// The library's name for the loader. The unversioned name exists only with the development package.
pub const LIBRARY: &str = "libcufile.so.0";

impl CuFile {
    /// The first needed call that this library lacks. `cuFileGetVersion` and `cuFileSetParameterBool`
    /// are newer than the rest and optional.
    pub fn missing_call(&self) -> Option<&libloading::Error> {
        [
            self.cuFileDriverOpen.as_ref().err(),
            self.cuFileDriverClose_v2.as_ref().err(),
            self.cuFileDriverGetProperties.as_ref().err(),
            self.cuFileHandleRegister.as_ref().err(),
            self.cuFileHandleDeregister.as_ref().err(),
            self.cuFileBufRegister.as_ref().err(),
            self.cuFileBufDeregister.as_ref().err(),
            self.cuFileRead.as_ref().err(),
            self.cuFileWrite.as_ref().err(),
        ]
        .into_iter()
        .flatten()
        .next()
    }
}
