//! Cuts a line into cells, and reads the number in a cell.

/// What a CSV file may have between its cells. nvidia-smi prints commas, and some spreadsheets save semicolons.
const DELIMITERS: [char; 2] = [';', ','];

pub fn delimiter_of(line: &str) -> Option<char> {
    DELIMITERS.into_iter().find(|&it| line.contains(it))
}

/// Whether a character is only found between cells or around them.
pub fn is_filler(c: char) -> bool {
    c.is_whitespace() || c == '"' || DELIMITERS.contains(&c)
}

/// Splits at the delimiter, outside quotes, or else at white space. Every cell is a part of `line`.
pub fn split(line: &str, delimiter: Option<char>) -> Vec<&str> {
    let Some(delimiter) = delimiter else { return line.split_whitespace().collect() };
    let mut is_quoted = false;
    let cells = line.split(|c| {
        is_quoted ^= c == '"';
        c == delimiter && !is_quoted
    });
    cells.map(|cell| cell.trim().trim_matches('"').trim()).collect()
}

/// Splits a line after its first words and the delimiter that may follow them.
pub fn split_stamp(line: &str, words: usize) -> (&str, &str) {
    let Some(last) = line.split(is_filler).filter(|it| !it.is_empty()).take(words).last() else {
        return ("", line);
    };
    let (prefix, rest) = line.split_at(end_in(line, last));
    (prefix.trim_start_matches(is_filler), rest.strip_prefix(is_filler).unwrap_or(rest))
}

/// Where `part`, which must be a part of `line`, starts in it.
pub fn start_in(line: &str, part: &str) -> usize {
    part.as_ptr() as usize - line.as_ptr() as usize
}

pub fn end_in(line: &str, part: &str) -> usize {
    start_in(line, part) + part.len()
}

/// Whether a cell is the number of a GPU or of another entity, which has 32 bits.
pub fn is_index(cell: &str) -> bool {
    cell.starts_with(|c: char| c.is_ascii_digit()) && cell.parse::<u32>().is_ok()
}

#[derive(Clone, Copy, PartialEq)]
pub enum Value {
    Number(f64),
    Missing,
    /// Such as a device's name, a version or a bus address.
    Text,
    /// A number in a form that neither tool prints, such as `1,5`.
    Unreadable,
}

/// Whether a cell could be a whole number with separators between its thousands.
fn is_grouped(cell: &str) -> bool {
    let is_digits = |group: &str| group.bytes().all(|it| it.is_ascii_digit());
    cell.split_once(['.', ',']).is_some_and(|(first, rest)| {
        matches!(first.parse(), Ok(1..1000))
            && rest.split(['.', ',']).all(|it| it.len() == 3 && is_digits(it))
    })
}

impl Value {
    /// A spreadsheet that saves semicolons may use a decimal comma, and so 1.234 and 1,234 are ambiguous.
    pub fn between(cell: &str, delimiter: Option<char>) -> Self {
        match delimiter {
            Some(';') if is_grouped(cell) => Self::Unreadable,
            Some(';') => Self::of(&cell.replace(',', ".")),
            _ => Self::of(cell),
        }
    }

    pub fn of(cell: &str) -> Self {
        // DCGM's sentinels for "no value" are sometimes printed as plain numbers.
        let is_blank =
            |value: f64| value >= 9.2e18 || (140_737_488_355_328.0..140_737_488_355_336.0).contains(&value);
        let is_marker =
            || ["", "-", "n/a", "n/w", "na", "[n/a]"].iter().any(|it| cell.eq_ignore_ascii_case(it));
        match cell.parse::<f64>() {
            Ok(value) if value.is_finite() && !is_blank(value) => Self::Number(value),
            Ok(_) => Self::Missing,
            // dcgmi ends a value that is too wide with dots, and has texts such as <<<NOT_SUPPORTED>>>.
            Err(_) if is_marker() || cell.ends_with("...") || cell.starts_with("<<<") => Self::Missing,
            Err(_) if is_grouped(cell) => Self::Unreadable,
            Err(_) if cell.starts_with(char::is_alphabetic) => Self::Text,
            Err(_) if cell.chars().all(|c| c.is_ascii_hexdigit() || "x.:-".contains(c)) => Self::Text,
            Err(_) => Self::Unreadable,
        }
    }
}
