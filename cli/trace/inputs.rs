//! Finds the files to merge, and tells traces from logs by their content.

use std::{
    borrow::Cow,
    fs::{self, File},
    io::{self, BufRead, BufReader, Read},
    ops::ControlFlow,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use gpuferry_os::text::printable;

const MAX_LINE_BYTES: usize = 1 << 16;

pub struct Input {
    pub path: PathBuf,
    /// Whether it is a Chrome trace. Otherwise it is taken for a dmon log.
    pub is_trace: bool,
    /// The trainer's number, for a log that was found in a folder.
    pub trainer: Option<u64>,
}

/// Which of a folder's logs to show, in the order of their trainers.
pub struct Group {
    pub size: usize,
    pub number: usize,
    pub shown: usize,
}

impl Input {
    fn at(path: PathBuf) -> Result<Self> {
        let mut input = Self { path, is_trace: false, trainer: None };
        let mut start = Vec::new();
        let read = input.open().and_then(|text| text.take(4096).read_to_end(&mut start));
        read.with_context(|| input.failed())?;
        start.retain(|byte| !byte.is_ascii_whitespace());
        input.is_trace = matches!(start[..], [b'{', ..] | [b'[', b'{' | b']', ..]);
        Ok(input)
    }

    /// Opens its text, decompressed and converted to UTF-8.
    pub fn open(&self) -> io::Result<BufReader<impl Read + use<>>> {
        if !self.path.metadata()?.is_file() {
            return Err(io::Error::other(
                "it is read twice, so it must be a regular file; save it to one first",
            ));
        }
        let mut file = BufReader::with_capacity(1 << 16, File::open(&self.path)?);
        let bytes: Box<dyn Read> = match file.fill_buf()?.starts_with(&[0x1f, 0x8b]) {
            true => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
            false => Box::new(file),
        };
        let text = encoding_rs_io::DecodeReaderBytesBuilder::new()
            .encoding(Some(encoding_rs::UTF_8))
            .bom_override(true)
            .strip_bom(true)
            .build(bytes);
        Ok(BufReader::with_capacity(1 << 16, text))
    }

    /// Passes each line and its number to `take`. A line ends at a line feed, a carriage return, or both.
    pub fn each_line(&self, mut take: impl FnMut(u64, &str) -> Result<ControlFlow<()>>) -> Result<()> {
        let (mut text, mut line, mut number, mut after_return) = (self.open()?, Vec::new(), 1, false);
        loop {
            let bytes = match text.fill_buf() {
                Ok([]) => return take(number, &plain(&line)).map(drop),
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    tracing::warn!(
                        "{} is cut short in line {number}; copy it again once its writer has ended",
                        printable(&self.path)
                    );
                    return Ok(());
                }
                bytes => bytes?,
            };
            let end = bytes.iter().position(|byte| b"\r\n".contains(byte));
            // A crash, or logrotate's copytruncate, leaves runs of zeros in a log.
            line.extend(bytes[..end.unwrap_or(bytes.len())].iter().filter(|&&byte| byte != 0));
            ensure!(
                line.len() <= MAX_LINE_BYTES,
                "line {number} is far too long for a dmon log; leave the file out"
            );
            let (used, ending) = end.map_or((bytes.len(), None), |end| (end + 1, Some(bytes[end])));
            text.consume(used);
            if ending.is_some() && !(after_return && line.is_empty() && ending == Some(b'\n')) {
                if take(number, &plain(&line))?.is_break() {
                    return Ok(());
                }
                line.clear();
                number += 1;
            }
            after_return = ending == Some(b'\r');
        }
    }

    pub fn failed(&self) -> String {
        format!("cannot merge {}", printable(&self.path))
    }

    pub fn file_name(&self) -> String {
        printable(self.path.file_name().unwrap_or_default()).to_string()
    }
}

/// A line's text, without the colours of a terminal's log or the no-break spaces of a web page.
fn plain(line: &[u8]) -> Cow<'_, str> {
    match String::from_utf8_lossy(line) {
        text if text.contains('\x1b') => anstream::adapter::strip_str(&text).to_string().into(),
        text if text.contains('\u{a0}') => text.replace('\u{a0}', " ").into(),
        text => text,
    }
}

/// The trainer's number, which is the last number in a log's name.
fn trainer_of(name: &str) -> Option<u64> {
    name.rsplit(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty())?.parse().ok()
}

fn in_folder(folder: &Path, group: Option<&Group>, output: &Path) -> Result<Vec<Input>> {
    let (mut traces, mut logs) = (Vec::new(), Vec::new());
    let entries = fs::read_dir(folder)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>());
    let mut paths = entries.with_context(|| format!("cannot list {}", printable(folder)))?;
    paths.sort();
    let is_hidden =
        |path: &Path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    for path in paths.into_iter().filter(|path| !path.is_dir() && !is_hidden(path) && !is_same(path, output))
    {
        let mut input = Input::at(path)?;
        if !input.is_trace {
            let why = "its name has no trainer's number, as dcgm.3 has; rename it or move it";
            let trainer = trainer_of(&input.path.file_name().unwrap_or_default().to_string_lossy());
            input.trainer = Some(trainer.with_context(|| format!("{}: {why}", input.failed()))?);
        }
        (if input.is_trace { &mut traces } else { &mut logs }).push(input);
    }
    logs.sort_by_key(|log| log.trainer);
    if let Some([a, b]) = logs.windows(2).find(|pair| pair[0].trainer == pair[1].trainer) {
        bail!("{} and {} have the same trainer's number; rename one", printable(&a.path), printable(&b.path));
    }
    if let Some(Group { size, number, shown }) = group.filter(|_| !logs.is_empty()) {
        let (first, count, folder) = (size.saturating_mul(*number), logs.len(), printable(folder));
        ensure!(
            first < count,
            "{folder} has {count} logs, so in groups of {size} there is no group {number}"
        );
        logs = logs.into_iter().skip(first).take(*shown.min(size)).collect();
    }
    ensure!(traces.len() + logs.len() > 0, "{} holds no file to merge", printable(folder));
    Ok(traces.into_iter().chain(logs).collect())
}

fn is_same(a: &Path, b: &Path) -> bool {
    a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
}

pub fn gather(paths: &[PathBuf], group: Option<&Group>, output: &Path) -> Result<Vec<Input>> {
    let mut inputs = Vec::new();
    for path in paths {
        ensure!(
            !is_same(path, output),
            "{} is an input too, and would be lost; name another output",
            printable(output)
        );
        match path.is_dir() {
            true => inputs.extend(in_folder(path, group, output)?),
            false => inputs.push(Input::at(path.clone())?),
        }
    }
    Ok(inputs)
}
