//! Filters that take system calls away from a command.

use std::{os::unix::process::CommandExt, process::Command};

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

/// Makes one system call fail in a command, as a container's seccomp profile does.
pub fn deny(command: &mut Command, call: i64, errno: i32) {
    filter(command, call, SeccompAction::Errno(errno as u32));
}

/// Denies a call only if the argument of this index compares so with the value.
pub fn deny_if(
    command: &mut Command,
    call: i64,
    (index, compare, value): (u8, SeccompCmpOp, u64),
    errno: i32,
) {
    let condition = SeccompCondition::new(index, SeccompCmpArgLen::Dword, compare, value).unwrap();
    apply(
        command,
        call,
        vec![SeccompRule::new(vec![condition]).unwrap()],
        SeccompAction::Errno(errno as u32),
    );
}

pub fn filter(command: &mut Command, call: i64, action: SeccompAction) {
    apply(command, call, Vec::new(), action);
}

fn apply(command: &mut Command, call: i64, rules: Vec<SeccompRule>, action: SeccompAction) {
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new([(call, rules)].into(), SeccompAction::Allow, action, architecture);
    let program: BpfProgram = filter.unwrap().try_into().unwrap();
    // SAFETY: between fork and exec this only makes two system calls.
    unsafe {
        command.pre_exec(move || {
            seccompiler::apply_filter(&program).map_err(|_| std::io::ErrorKind::Other.into())
        })
    };
}
