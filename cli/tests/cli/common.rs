//! Running the binary, and reading what it prints.

use std::{
    env,
    path::PathBuf,
    process::{Command, Output},
};

pub fn recogem() -> Command {
    let binary = env::var_os("RECOGEM_BIN").unwrap_or(env!("CARGO_BIN_EXE_recogem").into());
    // Tests run it from other folders.
    Command::new(std::path::absolute(binary).unwrap())
}

/// The folder with the Beauty data and checkpoints.
pub fn beauty() -> PathBuf {
    env::var_os("RECOGEM_BEAUTY").expect("RECOGEM_BEAUTY names the beauty folder").into()
}

/// The value for `--device`.
pub fn device() -> String {
    env::var("RECOGEM_DEVICE").unwrap_or("cpu".into())
}

pub trait Run {
    /// Expects success, and returns standard output.
    fn succeeds(&mut self) -> String;
    /// Expects an error but no panic, and returns standard error.
    fn fails(&mut self) -> String;
}

impl Run for Command {
    #[track_caller]
    fn succeeds(&mut self) -> String {
        let Output { status, stdout, stderr } = self.output().unwrap();
        assert!(status.success(), "{self:?}: {}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    #[track_caller]
    fn fails(&mut self) -> String {
        let Output { status, stderr, .. } = self.output().unwrap();
        let stderr = String::from_utf8(stderr).unwrap();
        assert!(matches!(status.code(), Some(1 | 2)), "{self:?} ended with {status}: {stderr}");
        stderr
    }
}

/// The number on the line that starts with `key`.
pub fn number_after(text: &str, key: &str) -> usize {
    let line = text.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

/// A process's bytes in memory.
pub fn resident(process: u32) -> usize {
    number_after(&std::fs::read_to_string(format!("/proc/{process}/status")).unwrap(), "VmRSS:")
        << 10
}
