//! Runs a job as a child that gets this process's signals, and ends this process as the job ended.

use std::{
    io, mem,
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Command, ExitStatus},
    ptr,
};

use rustix::process::{Resource, Rlimit, Signal, set_parent_process_death_signal, setrlimit};

/// These act on this process as usual, so that a shell sees the job stop.
const STOPS: [i32; 3] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];
/// A terminal sends these to its whole foreground group, so the job already has them.
const FROM_TERMINAL: [i32; 3] = [libc::SIGINT, libc::SIGQUIT, libc::SIGWINCH];

/// Starts the job and passes signals on until it ends. The process must have no other thread. The signals stay
/// blocked afterwards, so that a late one cannot replace the job's exit status.
pub fn run(job: &mut Command) -> io::Result<ExitStatus> {
    // SAFETY: zeros are valid signal sets, the calls write only to these two locals, and no handler is installed.
    let (passed, original) = unsafe {
        let (mut passed, mut original) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut passed);
        STOPS.iter().for_each(|&signal| _ = libc::sigdelset(&mut passed, signal));
        libc::sigprocmask(libc::SIG_BLOCK, &passed, &mut original);
        // If SIGCHLD were ignored, the kernel would discard the job's exit status.
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        (passed, original)
    };
    // SAFETY: the closure makes only system calls, and owns the set that it reads.
    unsafe {
        job.pre_exec(move || {
            libc::sigprocmask(libc::SIG_SETMASK, &original, ptr::null_mut());
            // SIGKILL cannot be caught, so the kernel passes that one on.
            Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
        })
    };
    let mut child = job.spawn()?;
    let pid = child.id().cast_signed();
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        // SAFETY: zeros are a valid `siginfo_t`, which is all that the calls write to. The child has not been
        // reaped, so `pid` is still its own.
        unsafe {
            let mut info: libc::siginfo_t = mem::zeroed();
            let signal = libc::sigwaitinfo(&passed, &mut info);
            let has_it = match info.si_code {
                libc::SI_KERNEL => FROM_TERMINAL.contains(&signal),
                _ => info.si_pid() == pid,
            };
            if signal > 0 && signal != libc::SIGCHLD && !has_it {
                libc::kill(pid, signal);
            }
        }
    }
}

/// Dies from the signal that ended the job, or else returns the job's exit status.
pub fn end_like(status: ExitStatus) -> u8 {
    let Some(signal) = status.signal() else { return status.code().unwrap_or(1) as u8 };
    // A core dump of this process could overwrite the job's.
    let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    let _ = signal_hook::low_level::emulate_default_handler(signal);
    128 + signal as u8
}
