//! Checks that `gpuferry.h` and `gpuferry.pc` agree with this crate, and what no C program can provoke.

use std::{
    any::type_name_of_val,
    ffi::CStr,
    io::Write,
    mem::offset_of,
    process::{Command, Stdio},
};

use gpuferry_client::{Direction, Priority, WriteMode};

use crate::{abi, batch::*, buffer::*, client::*, completion::*, error::*, file::*, transfer::*};

const HEADER: &str = include_str!("../gpuferry.h");

/// Compiles C after the header. The compiler fails on a false assertion or a conflicting declaration.
fn compile(lines: &[String]) {
    let mut compiler = Command::new("cc")
        .args(["-std=c11", "-Werror", "-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    writeln!(compiler.stdin.take().unwrap(), "{HEADER}{}", lines.join("\n")).unwrap();
    let output = compiler.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

fn assertion(condition: String) -> String {
    format!("_Static_assert({condition}, \"{condition}\");")
}

/// The C spelling of a Rust type. A `char` may be signed or not, and the header has no other 8-bit type.
fn in_c(rust: &str) -> String {
    if let Some(target) = rust.strip_prefix("*const ") {
        return format!("{} const *", in_c(target));
    }
    if let Some(target) = rust.strip_prefix("*mut ") {
        return format!("{} *", in_c(target));
    }
    match rust.trim_end_matches('>').rsplit("::").next().unwrap() {
        "i8" | "u8" => "char".into(),
        "i32" => "int".into(),
        "i64" => "int64_t".into(),
        "u32" => "uint32_t".into(),
        "u64" => "uint64_t".into(),
        "usize" => "size_t".into(),
        "c_void" | "" => "void".into(),
        "Handle" => "gpuferry_file".into(),
        name => format!("gpuferry_{}", name.replace("Options", "_options").to_lowercase()),
    }
}

/// Assertions of a struct's size, and of the type and place of every field.
macro_rules! layout {
    ($type:ident { $($field:ident)* }) => {{
        let (name, $type { $($field),* }) = (in_c(stringify!($type)), $type::default());
        assert_eq!(0 $(+ size_of_val(&$field))*, size_of::<$type>(), "{name} has padding");
        let mut conditions = vec![format!("sizeof({name}) == {}", size_of::<$type>())];
        $(
            let (field, kind) = (stringify!($field), in_c(type_name_of_val(&$field)));
            conditions.push(format!("offsetof({name}, {field}) == {}", offset_of!($type, $field)));
            conditions.push(format!("_Generic((({name} *)0)->{field}, {kind}: 1, default: 0)"));
        )*
        conditions.into_iter().map(assertion).collect::<Vec<_>>()
    }};
}

#[test]
fn the_header_has_the_same_structs() {
    let structs = [
        layout!(ConnectOptions { struct_size socket daemon_program flags }),
        layout!(OpenOptions { struct_size direction mode expected_size near }),
        layout!(Segment { buffer buffer_offset file_offset length }),
        layout!(Transfer { struct_size file path segments segment_count direction mode priority permissions }),
        layout!(Completion {
            struct_size bytes bytes_bounced route engine copied_by reason
            start_unix_ns queued_ns storage_ns copy_ns sync_ns total_ns bytes_from_cache bytes_shared
        }),
    ];
    let defined = HEADER.lines().filter(|line| line.starts_with("typedef struct") && line.ends_with('{'));
    assert_eq!(defined.count(), structs.len());
    compile(&structs.concat());
}

/// The C declaration of each function, given with an underscore for each parameter.
macro_rules! declarations {
    ($($name:ident($($parameter:tt)*))*) => {[$({
        let signature = type_name_of_val(&($name as unsafe extern "C" fn($($parameter),*) -> _));
        let (parameters, result) = signature.split_once('(').unwrap().1.split_once(')').unwrap();
        let parameters = Vec::from_iter(parameters.split(", ").map(in_c)).join(", ");
        format!("{} {}({parameters});", in_c(result.trim_start_matches(" -> ")), stringify!($name))
    }),*]};
}

#[test]
fn the_header_has_the_same_functions() {
    let functions = declarations! {
        gpuferry_last_error() gpuferry_connect(_ _) gpuferry_disconnect(_)
        gpuferry_alloc(_ _ _ _) gpuferry_register(_ _ _ _ _) gpuferry_release(_)
        gpuferry_open(_ _ _ _) gpuferry_open_fd(_ _ _ _) gpuferry_commit(_) gpuferry_close(_)
        gpuferry_submit(_ _ _ _ _) gpuferry_wait(_ _) gpuferry_wait_one(_ _ _ _) gpuferry_cancel(_)
        gpuferry_free_batch(_)
    };
    let declared = HEADER.lines().filter(|line| line.starts_with(char::is_alphabetic) && line.contains('('));
    assert_eq!(declared.count(), functions.len());
    compile(&functions);
}

#[test]
fn the_header_has_the_same_constants() {
    let constants = [
        ("FAIL_ON_FALLBACK", abi::FAIL_ON_FALLBACK as i64),
        ("HOST", abi::HOST.into()),
        ("GPU", abi::GPU.into()),
        ("READ", Direction::Read as i64),
        ("WRITE", Direction::Write as i64),
        ("IN_PLACE", WriteMode::InPlace as i64),
        ("SYNC", WriteMode::Sync as i64),
        ("ATOMIC", WriteMode::Atomic as i64),
        ("NORMAL", Priority::Normal as i64),
        ("URGENT", Priority::Urgent as i64),
        ("BULK", Priority::Bulk as i64),
        ("FOREVER", -1),
        ("PENDING", abi::PENDING.into()),
    ];
    assert_eq!(HEADER.matches(" = ").count(), constants.len());
    compile(&constants.map(|(name, value)| assertion(format!("GPUFERRY_{name} == {value}"))));
    let all_streams =
        format!("#define GPUFERRY_ALL_STREAMS ((void *)(intptr_t){})", abi::ALL_STREAMS as isize);
    assert!(HEADER.contains(&all_streams));
}

#[test]
fn the_pkg_config_file_has_the_workspaces_version() {
    let version = include_str!("../gpuferry.pc").lines().find_map(|line| line.strip_prefix("Version: "));
    assert_eq!(version, Some(env!("CARGO_PKG_VERSION")));
}

fn last_error() -> String {
    // SAFETY: the message is this thread's, and is copied before the next call.
    unsafe { CStr::from_ptr(gpuferry_last_error()) }.to_str().unwrap().into()
}

#[test]
fn a_panic_becomes_an_error() {
    assert_eq!(guard(|| panic!("the table is full")), -libc::EIO);
    assert!(last_error().contains("failed internally (the table is full)"), "{}", last_error());
}

#[test]
fn a_failure_is_always_negative_and_a_long_message_is_cut_between_characters() {
    assert_eq!(guard(|| Err(Error::new(0, "é".repeat(3000)))), -libc::EIO);
    assert_eq!(last_error(), "é".repeat(2047));
}
