//! Parses the output of `dcgmi dmon` and `nvidia-smi dmon`, plain or CSV, a line at a time. It does no I/O.

mod cells;
mod dcgmi;
mod fault;
mod header;
mod rounds;
mod smi;
#[cfg(test)]
mod tests;

use cells::{Value, is_filler, split_stamp};
use fault::Fault;
use header::{Column, Role, Titles};
pub use header::{Header, Tool};
pub use rounds::MAX_ENTITIES;
use rounds::Rounds;

use super::time::{Stamp, parse_clock, parse_date};

/// The starts of lines that the tools print beside their tables.
const BANNERS: [&str; 8] = [
    "started host engine",
    "host engine",
    "nv-hostengine",
    "dmon was stopped",
    "warning",
    "nohup:",
    "^c",
    "terminated",
];

pub struct Row<'a> {
    pub tool: Tool,
    /// Such as "GPU 0", "GPU-I 1" or "GPU 0 GI 1".
    pub entity: &'a str,
    pub stamp: Stamp,
    /// What is wrong with a value that was left out.
    pub fault: Option<Fault>,
    columns: &'a [Column],
    values: &'a [Option<f64>],
}

impl Row<'_> {
    pub fn values(&self) -> impl Iterator<Item = (&str, f64)> {
        self.columns
            .iter()
            .zip(self.values)
            .filter_map(|(column, value)| Some((column.name.as_str(), (*value)?)))
    }

    /// The number of the GPU that the row describes, or whose link or instance it describes.
    pub fn gpu(&self) -> Option<u32> {
        self.entity.strip_prefix("GPU ")?.split(' ').next()?.parse().ok()
    }
}

#[derive(Default)]
pub struct Parser {
    header: Option<Header>,
    /// Whether the header's titles came after the last row, so that a line of units belongs to them.
    is_header_new: bool,
    /// Whether the parser is inside a multi-line warning, which lasts until the next header or row.
    in_banner: bool,
    rounds: Rounds,
    entity: String,
    values: Vec<Option<f64>>,
}

impl Parser {
    /// `given` names the columns of the rows that come before any header.
    pub fn new(given: Option<Header>) -> Self {
        Self { header: given, ..Self::default() }
    }

    pub fn has_header(&self) -> bool {
        self.header.as_ref().is_some_and(|it| !it.is_given)
    }

    /// Parses a line. Returns `None` for a header, a comment, a banner or a blank line.
    pub fn line(&mut self, line: &str) -> Result<Option<Row<'_>>, Fault> {
        let text = line.trim_start_matches(is_filler);
        if text.is_empty() {
            return Ok(None);
        }
        let outcome = if text.starts_with('#') { Err(Fault::NotRow(text.into())) } else { self.row(line) };
        let (stamp, fault) = match outcome {
            Ok(read) => read,
            Err(fault) => return self.other(line, fault).map(|()| None),
        };
        (self.in_banner, self.is_header_new) = (false, false);
        let Self { header, entity, values, .. } = self;
        Ok(header.as_ref().map(|it| Row {
            tool: it.tool,
            entity,
            stamp,
            fault,
            columns: &it.columns,
            values,
        }))
    }

    /// Takes a line that is no readable row. Returns `fault` if it is nothing else either.
    fn other(&mut self, line: &str, fault: Fault) -> Result<(), Fault> {
        let titles = Titles::of(line);
        if let Some(mut header) = Header::parse(&titles, titles.has_hash && self.header.is_none()) {
            self.header.take().into_iter().for_each(|earlier| header.inherit(&earlier));
            if header.columns.iter().any(|it| it.title == "pid") {
                return Err(Fault::Processes);
            }
            (self.header, self.is_header_new, self.in_banner) = (Some(header), true, false);
            return Ok(());
        }
        if titles.has_units() {
            return self.units(&titles);
        }
        let text = line.trim_start_matches(is_filler);
        let starts = |word: &str| text.get(..word.len()).is_some_and(|it| it.eq_ignore_ascii_case(word));
        if BANNERS.into_iter().any(starts) {
            self.in_banner = starts("warning");
            return Ok(());
        }
        let Some(header) = &self.header else {
            return if is_row(text) { Err(Fault::NoHeader) } else { Ok(()) };
        };
        let is_comment =
            text.starts_with('#') || (titles.has_hash && titles.stamp_words == header.stamp_words);
        let is_noise = self.in_banner || (header.tool == Tool::Dcgmi && titles.find("id").is_some());
        if is_comment || (is_noise && matches!(fault, Fault::NotRow(_))) { Ok(()) } else { Err(fault) }
    }

    fn units(&mut self, units: &Titles) -> Result<(), Fault> {
        let fits = |header: &mut Option<Header>| header.as_mut().is_some_and(|it| it.set_units(units));
        if std::mem::take(&mut self.is_header_new) && self.has_header() {
            fits(&mut self.header);
        } else if let Some(header) = Header::from_units(units) {
            self.header = Some(header);
        } else if !fits(&mut self.header) {
            self.header = None;
            return Err(Fault::OnlyUnits);
        }
        Ok(())
    }

    /// Leaves the row's entity and values in `self`.
    fn row(&mut self, line: &str) -> Result<(Stamp, Option<Fault>), Fault> {
        let header = self.header.as_mut().ok_or(Fault::NoHeader)?;
        let (prefix, body) = split_stamp(line, header.stamp_words);
        let delimiter = header.delimiter_in(body);
        let (cells, fault) = cells_of(header, body, delimiter);
        let entity = cells.get(header.entity).copied().unwrap_or_default();
        if !header.is_entity(entity) {
            return Err(fault
                .filter(|it| matches!(it, Fault::Joined))
                .unwrap_or(Fault::NotRow(line.trim().into())));
        }
        self.entity.clear();
        self.entity += if header.tool == Tool::Smi { "GPU " } else { "" };
        self.entity.extend(entity.split_whitespace().flat_map(|word| [" ", word]).skip(1));
        for (column, cell) in header.columns.iter().zip(&cells) {
            if column.role == Role::Instance && Value::of(cell) != Value::Missing {
                self.entity += &format!(" {} {cell:.40}", smi::kind_of(&column.title).to_ascii_uppercase());
            }
        }
        // A row counts toward its round even if its cells are unreadable.
        let round = self.rounds.count(&self.entity)?;
        fault.map_or(Ok(()), Err)?;

        let no_time = |text: &str| Fault::Time(text.into());
        let mut stamp = Stamp::Round(None, round);
        if !prefix.is_empty() {
            stamp = Stamp::parse(prefix).ok_or_else(|| no_time(prefix))?;
        }
        let (mut date, mut fault) = (stamp.date(), None);
        self.values.clear();
        for (column, cell) in header.columns.iter_mut().zip(cells) {
            let mut number = None;
            match (column.role, Value::between(cell, delimiter)) {
                (Role::Date, _) => date = Some(parse_date(cell).ok_or_else(|| no_time(cell))?),
                (Role::Clock, _) => {
                    stamp = Stamp::Local(None, parse_clock(cell).ok_or_else(|| no_time(cell))?)
                }
                (Role::Timestamp, _) => stamp = Stamp::parse(cell).ok_or_else(|| no_time(cell))?,
                (Role::Value, Value::Number(value)) => (number, column.is_numeric) = (Some(value), true),
                (Role::Value, Value::Text) if !column.is_numeric => {}
                (Role::Value, Value::Text | Value::Unreadable) => {
                    fault = Some(Fault::Number { column: column.title.clone(), cell: cell.into() })
                }
                _ => {}
            }
            self.values.push(number);
        }
        Ok((stamp.on(date), fault))
    }
}

/// Whether a line looks like a row of either tool, perhaps after its date and time.
fn is_row(line: &str) -> bool {
    let words = Vec::from_iter(line.split(is_filler).filter(|it| !it.is_empty()));
    let is_figure = |word: &&str| *word == "-" || word.starts_with(|c: char| c.is_ascii_digit());
    let figures = words.iter().copied().take_while(is_figure).count();
    words.get(figures).map_or(words.len() > 1, |word| dcgmi::is_row(&line[cells::start_in(line, word)..]))
}

/// A cell for each column. If the row does not have that, these are its first cells and the fault.
fn cells_of<'a>(header: &Header, row: &'a str, delimiter: Option<char>) -> (Vec<&'a str>, Option<Fault>) {
    let columns = header.columns.len();
    let miscount = |cells| Some(Fault::Cells { cells, columns, is_given: header.is_given });
    if header.tool == Tool::Smi || delimiter.is_some() {
        let mut cells = cells::split(row, delimiter);
        while cells.len() > columns && cells.pop_if(|cell| cell.is_empty()).is_some() {}
        let count = cells.len();
        return (cells, miscount(count).filter(|_| count != columns));
    }
    let (mut words, mut cells) = (row.split_whitespace(), Vec::with_capacity(columns));
    cells.extend(words.by_ref().take(header.entity));
    let rest = words.next().map_or("", |word| &row[cells::start_in(row, word)..]);
    if let Some((entity, values)) = header.layout.read(rest) {
        cells.extend([entity].into_iter().chain(values));
        return (cells, None);
    }
    let Some(entity) = dcgmi::entity_of(rest).filter(|it| !header.layout.overflows(it)) else {
        return (cells, dcgmi::is_row(rest).then_some(Fault::Joined));
    };
    cells.push(entity);
    let count = cells.len() + rest[entity.len()..].split_whitespace().count();
    (cells, miscount(count))
}
