//! Reads the text files that `tune` is given.

/// Decodes UTF-8, or UTF-16 with a byte order mark, as some editors save it.
pub fn read_text(path: &std::path::Path) -> Result<String, String> {
    let bytes = std::fs::read(path).map_err(|error| error.to_string())?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
