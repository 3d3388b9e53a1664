//! Writes a trace file. Unless it is compressed, the file is valid JSON after every write, so it opens even
//! if the recorder is killed.

use std::{
    fs::File,
    io::{self, Seek, SeekFrom, Write},
    path::Path,
};

use flate2::{Compression, write::GzEncoder};

use super::{chrome::Events, time::Time};

const END: &[u8] = b"\n]}\n";

pub enum Output {
    Seekable(File),
    Pipe(File),
    Compressed(GzEncoder<File>),
}

impl Output {
    /// It is compressed if `name` ends in `.gz`.
    pub fn new(mut file: File, name: &Path, base: Time) -> io::Result<Self> {
        let mut output = match () {
            () if name.extension().is_some_and(|it| it == "gz") => {
                Self::Compressed(GzEncoder::new(file, Compression::fast()))
            }
            () if file.metadata()?.is_file() && file.rewind().is_ok() => Self::Seekable(file),
            () => Self::Pipe(file),
        };
        // PyTorch stores its base under the same key. The first event lets all others start with a comma.
        let start = format!(
            "{{\"displayTimeUnit\":\"ns\",\"baseTimeNanoseconds\":{base},\"traceEvents\":[\n{}",
            r#"{"ph":"M","pid":0,"tid":0,"name":"trace_writer","args":{"name":"gpuferry"}}"#
        );
        output.write(&mut start.into()).map(|()| output)
    }

    /// Writes the events' text, and clears it.
    pub fn append(&mut self, events: &mut Events) -> io::Result<()> {
        if events.text.is_empty() { Ok(()) } else { self.write(&mut events.text) }
    }

    fn write(&mut self, text: &mut Vec<u8>) -> io::Result<()> {
        match self {
            Self::Seekable(file) => {
                let start = file.stream_position()?;
                text.extend(END);
                // If the write fails, as on a full drive, restore the ending so that the file stays valid.
                file.write_all(text).inspect_err(|_| {
                    let _ = file
                        .set_len(start + END.len() as u64)
                        .and(file.seek(SeekFrom::Start(start)))
                        .and_then(|_| file.write_all(END));
                })?;
                file.seek_relative(-(END.len() as i64))?;
            }
            Self::Pipe(file) => file.write_all(text)?,
            Self::Compressed(file) => file.write_all(text)?,
        }
        text.clear();
        Ok(())
    }

    pub fn finish(self) -> io::Result<()> {
        match self {
            Self::Seekable(_) => Ok(()),
            Self::Pipe(mut file) => file.write_all(END),
            Self::Compressed(mut file) => file.write_all(END).and_then(|()| file.try_finish()),
        }
    }
}
