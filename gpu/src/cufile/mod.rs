//! GPUDirect Storage through cuFile.
//!
//! cuFile's compatibility mode succeeds at everything while copying through host memory, more slowly
//! than the staged route. It is turned off here, and a library that still runs in it is refused.

mod driver;
mod io;

pub use driver::{CuFile, check_host, installed_version, kernel_symbols_are_hidden, library_path};
pub use io::{Arena, File};
