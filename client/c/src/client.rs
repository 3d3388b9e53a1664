//! Connecting and disconnecting.

use std::{
    ffi::{c_char, c_int},
    mem, ptr,
};

use gpuferry_client::{Client, Options};

use crate::abi::FAIL_ON_FALLBACK;
use crate::arguments::{self, Versioned};
use crate::error::invalid;
use crate::handle::{self, Handle};
use crate::logging;
use crate::wait::block_on;

#[repr(C)]
#[derive(Default)]
pub struct ConnectOptions {
    pub struct_size: usize,
    pub socket: *const c_char,
    pub daemon_program: *const c_char,
    pub flags: u64,
}

// SAFETY: it holds only numbers and raw pointers, and a test finds any padding.
unsafe impl Versioned for ConnectOptions {
    const NAME: &str = "gpuferry_connect_options";
}

/// Blocks SIGPIPE on this thread until it is dropped, so that the threads which start meanwhile block it for
/// good. A C program does not ignore that signal, and would be killed by a write to a daemon that has died.
struct SigpipeBlocked(libc::sigset_t);

impl SigpipeBlocked {
    fn new() -> Self {
        // SAFETY: zeros are a valid signal set, and the calls write only to the locals.
        unsafe {
            let (mut sigpipe, mut earlier) = (mem::zeroed(), mem::zeroed());
            libc::sigemptyset(&mut sigpipe);
            libc::sigaddset(&mut sigpipe, libc::SIGPIPE);
            libc::pthread_sigmask(libc::SIG_BLOCK, &sigpipe, &mut earlier);
            Self(earlier)
        }
    }
}

impl Drop for SigpipeBlocked {
    fn drop(&mut self) {
        // SAFETY: the call only reads the set.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, ptr::null_mut()) };
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuferry_connect(
    options: *const ConnectOptions,
    client: *mut *mut Handle<Client>,
) -> c_int {
    let connect = || {
        // SAFETY: the caller keeps the options and their strings valid during the call.
        let (flags, socket, program) = unsafe {
            let given = arguments::read(options)?;
            (given.flags, arguments::string(given.socket), arguments::string(given.daemon_program))
        };
        if flags & !FAIL_ON_FALLBACK != 0 {
            return Err(invalid!("flags is {flags:#x}; set it to 0 or GPUFERRY_FAIL_ON_FALLBACK"));
        }
        logging::start();
        let mut options = socket.map_or_else(Options::default, Options::at);
        options.daemon_command.extend(program.map(Into::into));
        options.strict |= flags & FAIL_ON_FALLBACK != 0;
        let _blocked = SigpipeBlocked::new();
        Ok(block_on(Client::connect_with(options))?)
    };
    // SAFETY: `client` is NULL or the caller's variable.
    unsafe { handle::create("client", client, connect) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuferry_disconnect(client: *mut Handle<Client>) {
    // SAFETY: the caller gives the handle up.
    unsafe { handle::free(client, |client| block_on(client.disconnect())) }
}
