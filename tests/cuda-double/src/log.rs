//! The logs of events and of driver calls, to which several processes and users may append.

use std::{
    env,
    fs::{File, Permissions},
    io::{self, ErrorKind, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
    process, thread,
    time::Duration,
};

use crate::{settings::SETTINGS, violation};

/// Appends "PID EVENT GPU" to the file that `CUDA_DOUBLE_LOG` names.
pub fn log(event: &str, gpu: usize) {
    if let Some(path) = env::var_os("CUDA_DOUBLE_LOG") {
        append(path.as_ref(), &format!("{} {event} {gpu}\n", process::id()));
    }
}

/// Appends "PID NAME" to the file that `CUDA_DOUBLE_CALL_LOG` names.
pub fn log_call(name: &str) {
    if let Some(path) = &SETTINGS.call_log {
        append(path, &format!("{} {name}\n", process::id()));
    }
}

/// An existing file is opened without `O_CREAT`, which a sticky folder refuses for another user's file.
fn open(path: &Path) -> io::Result<File> {
    match File::options().append(true).open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let file = File::options().append(true).create_new(true).open(path)?;
            file.set_permissions(Permissions::from_mode(0o666))?;
            Ok(file)
        }
        opened => opened,
    }
}

fn append(path: &Path, line: &str) {
    // Another process may have just created the file, and not yet have set its permissions.
    for _ in 0..50 {
        if open(path).and_then(|mut file| file.write_all(line.as_bytes())).is_ok() {
            return;
        }
        thread::sleep(Duration::from_millis(10));
    }
    violation(&format!("cannot write to the log {}", path.display()));
}
