//! A command in a real terminal, whose screen a test can read and whose keys it can press.

use std::{
    fs,
    io::Write,
    process::{Child, Command, Stdio},
};

use super::eventually;

pub struct Terminal {
    script: Child,
    output: tempfile::NamedTempFile,
    columns: u16,
}

impl Terminal {
    /// The terminal has 24 rows.
    pub fn run(command: &Command, columns: u16) -> Self {
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let quoted = words.map(|word| format!(" '{}'", word.to_str().unwrap().replace('\'', r"'\''")));
        let line = format!("stty cols {columns} rows 24 && exec{}", String::from_iter(quoted));
        let (mut script, output) = (Command::new("script"), tempfile::NamedTempFile::new().unwrap());
        script.args(["-qefc", &line, "/dev/null"]).env("SHELL", "/bin/sh").env("TERM", "xterm");
        for (name, value) in command.get_envs() {
            match value {
                Some(value) => script.env(name, value),
                None => script.env_remove(name),
            };
        }
        command.get_current_dir().map(|directory| script.current_dir(directory));
        let script = script.stdin(Stdio::piped()).stdout(output.reopen().unwrap()).spawn().unwrap();
        Self { script, output, columns }
    }

    pub fn screen(&self) -> String {
        let mut parser = vt100::Parser::new(24, self.columns, 0);
        parser.process(&fs::read(&self.output).unwrap());
        Vec::from_iter(parser.screen().rows(0, self.columns)).join("\n")
    }

    /// Waits until one line has all these texts, and returns it.
    #[track_caller]
    pub fn line_with(&self, texts: &[&str]) -> String {
        let mut found = None;
        eventually(&format!("a line shows {texts:?}"), || {
            std::thread::sleep(std::time::Duration::from_millis(20));
            found =
                self.screen().lines().find(|it| texts.iter().all(|text| it.contains(text))).map(String::from);
            found.is_some()
        });
        found.unwrap()
    }

    pub fn press(&mut self, keys: &str) {
        self.script.stdin.as_mut().unwrap().write_all(keys.as_bytes()).unwrap();
    }

    /// Waits for the command, which must succeed.
    pub fn finish(mut self) {
        let _input = self.script.stdin.take();
        assert!(self.script.wait().unwrap().success());
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the terminal shows:\n{}", self.screen());
        }
        let _ = (self.script.kill(), self.script.wait());
    }
}
