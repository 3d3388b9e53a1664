//! Escapes untrusted bytes, so that they cannot forge log lines or control a terminal.

use std::{
    ffi::OsStr,
    fmt::{self, Write},
    os::unix::ffi::OsStrExt,
};

/// Displays bytes with control characters, direction overrides and invalid UTF-8 escaped.
#[derive(Clone, Copy)]
pub struct Printable<'a>(pub &'a [u8]);

/// A path or a name, safe to print.
pub fn printable(text: &(impl AsRef<OsStr> + ?Sized)) -> Printable<'_> {
    Printable(text.as_ref().as_bytes())
}

/// Whether a terminal would interpret a character instead of displaying it.
pub fn is_active(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The known word that is most similar to a mistyped one.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let likeness = |other: &str| strsim::jaro_winkler(&word.to_lowercase(), other);
    known.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for chunk in self.0.utf8_chunks() {
            let (plain, rest) =
                chunk.valid().split_at(chunk.valid().find(is_active).unwrap_or(chunk.valid().len()));
            f.write_str(plain)?;
            for c in rest.chars() {
                if is_active(c) {
                    write!(f, "{}", c.escape_default())?;
                } else {
                    f.write_char(c)?;
                }
            }
            for byte in chunk.invalid() {
                write!(f, "\\x{byte:02x}")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_what_a_terminal_would_interpret() {
        assert_eq!(printable("modèle 模型.pt").to_string(), "modèle 模型.pt");
        assert_eq!(Printable(b"a\n\x1b[2J\xff").to_string(), r"a\n\u{1b}[2J\xff");
        assert_eq!(printable("a\u{202e}b").to_string(), r"a\u{202e}b");
    }
}
