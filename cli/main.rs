fn main() -> std::process::ExitCode {
    // SAFETY: no other thread exists yet.
    unsafe { gpuferry::run(std::env::args_os(), Vec::new()) }.into()
}
