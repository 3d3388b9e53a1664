//! Reads the lines that name a log's columns and their units.

use std::collections::HashMap;

use super::cells::{self, Value, is_filler};
use super::dcgmi::{self, Layout};
use super::smi;

/// The most words that a wrapper script's timestamp has.
const MAX_STAMP_WORDS: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Tool {
    Dcgmi,
    Smi,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    Entity,
    /// The number of a MIG instance within the GPU.
    Instance,
    Date,
    /// A time of day.
    Clock,
    Timestamp,
    Value,
    /// A column without a title, as a spreadsheet may add.
    Ignored,
}

#[derive(Clone)]
pub struct Column {
    pub role: Role,
    /// A repeated title is numbered, since dcgmi cuts the names of several fields to the same nine letters.
    pub title: String,
    /// The title and its unit.
    pub name: String,
    /// Whether the column is known to hold numbers, so that a text in it is a mistake.
    pub is_numeric: bool,
}

impl Column {
    fn set_unit(&mut self, unit: &str) {
        self.name = format!("{} ({unit})", self.title);
        self.is_numeric = true;
    }
}

fn has_number(cells: &[&str]) -> bool {
    cells.iter().any(|cell| matches!(Value::of(cell), Value::Number(_)))
}

/// A line that may hold titles or units.
pub struct Titles<'a> {
    line: &'a str,
    /// How many words come before its `#`, as when a wrapper script puts a timestamp on every line.
    pub stamp_words: usize,
    pub has_hash: bool,
    delimiter: Option<char>,
    cells: Vec<&'a str>,
}

impl<'a> Titles<'a> {
    pub fn of(line: &'a str) -> Self {
        let hash = line.find('#').filter(|&at| at == 0 || line[..at].ends_with(is_filler));
        let before = &line[..hash.unwrap_or(0)];
        let words = before.split(is_filler).filter(|it| !it.is_empty()).count();
        let is_stamp = words <= MAX_STAMP_WORDS && before.contains(|c: char| c.is_ascii_digit());
        let body = if is_stamp { &line[before.trim_end_matches('"').len()..] } else { line };
        let delimiter = cells::delimiter_of(body);
        let mut cells = cells::split(body, delimiter);
        cells.iter_mut().for_each(|cell| *cell = cell.trim_start_matches('#').trim_start());
        if delimiter.is_none() {
            cells.retain(|cell| !cell.is_empty());
        }
        while cells.pop_if(|cell| cell.is_empty()).is_some() {}
        let has_hash = hash.is_some() && (is_stamp || words == 0);
        Self { line, stamp_words: if is_stamp { words } else { 0 }, has_hash, delimiter, cells }
    }

    /// The place of a word among the first cells, where the entity's column is.
    pub fn find(&self, word: &str) -> Option<usize> {
        let reach = if self.delimiter.is_some() { usize::MAX } else { MAX_STAMP_WORDS + 1 };
        self.cells.iter().take(reach).position(|cell| cell.eq_ignore_ascii_case(word))
    }

    /// Whether this is nvidia-smi's line of units, which has `Idx` under `gpu` and no value.
    pub fn has_units(&self) -> bool {
        self.find("idx").is_some_and(|at| !has_number(&self.cells[at..]))
    }
}

#[derive(Clone)]
pub struct Header {
    pub tool: Tool,
    pub columns: Vec<Column>,
    /// The index of the entity's column.
    pub entity: usize,
    pub stamp_words: usize,
    delimiter: Option<char>,
    /// Whether one tab separates each title from the next, so that tabs in a row may mark its blank cells.
    is_tabbed: bool,
    /// Whether it comes from `--columns`, which does not tell what separates the cells.
    pub is_given: bool,
    pub layout: Layout,
}

impl Header {
    /// Parses the value of `--columns`.
    pub fn given(names: &str) -> Result<Self, &'static str> {
        let line = Vec::from_iter(names.split(is_filler).filter(|it| !it.is_empty())).join(" ");
        let header = Self::parse(&Titles::of(&line), true).map(|it| Self { is_given: true, ..it });
        header.ok_or("expected the name of every column, such as Date,Time,gpu,pwr,sm or Entity,SMACT,POWER")
    }

    /// A comment can also start with "gpu" or "Entity". So unless `is_expected`, the other titles must look
    /// like the tool's too.
    pub fn parse(titles: &Titles, is_expected: bool) -> Option<Self> {
        let (tool, entity) = match titles.find("entity").or(titles.find("entityid")) {
            Some(at) => (Tool::Dcgmi, at),
            None => (Tool::Smi, titles.find("gpu")?),
        };
        let mut cells = titles.cells.clone();
        if tool == Tool::Dcgmi && cells.get(entity + 1).is_some_and(|it| it.eq_ignore_ascii_case("id")) {
            cells.remove(entity + 1);
        }
        let mut header = Self::new(tool, entity, &cells, titles);
        header.layout = Layout::new(titles.line, cells[entity], &cells[entity + 1..]);

        let values = || header.columns.iter().zip(&cells).filter(|(column, _)| column.role == Role::Value);
        let familiar = match tool {
            Tool::Dcgmi => values().filter(|(column, cell)| column.title == **cell).count(),
            Tool::Smi => values().filter(|(column, _)| column.is_numeric).count(),
        };
        let starts_row = titles.delimiter.is_some()
            || header.columns[..entity]
                .iter()
                .all(|it| matches!(it.role, Role::Date | Role::Clock | Role::Timestamp));
        let needed = if is_expected { 0 } else { values().count().clamp(1, 2) };
        (starts_row && !has_number(&cells) && values().count() > 0 && familiar >= needed).then_some(header)
    }

    /// The header of a log from `nvidia-smi dmon --format noheader`, if its line of units is enough to tell.
    pub fn from_units(units: &Titles) -> Option<Self> {
        let entity = units.find("idx")?;
        let time = |unit: &&str| if unit.contains(':') { "time" } else { "date" };
        let mut names = Vec::from_iter(units.cells[..entity].iter().map(time).chain(["gpu"]));
        names.extend(smi::names_of(&units.cells[entity + 1..]).filter(|it| !it.is_empty())?);
        Some(Self::new(Tool::Smi, entity, &names, units))
    }

    fn new(tool: Tool, entity: usize, names: &[&str], line: &Titles) -> Self {
        let mut counts = HashMap::new();
        let column = |(index, name): (usize, &&str)| {
            let lower = name.to_ascii_lowercase();
            let role = match lower.as_str() {
                _ if index == entity => Role::Entity,
                "" => Role::Ignored,
                "date" => Role::Date,
                "time" => Role::Clock,
                "timestamp" => Role::Timestamp,
                name if tool == Tool::Smi && smi::INSTANCES.contains(&smi::kind_of(name)) => Role::Instance,
                _ => Role::Value,
            };
            let unit = smi::unit_of(&lower).filter(|_| tool == Tool::Smi);
            let title = if tool == Tool::Smi { lower } else { name.to_ascii_uppercase() };
            let count = *counts.entry(title.clone()).and_modify(|it| *it += 1).or_insert(1);
            let title = if count > 1 { format!("{title} #{count}") } else { title };
            let mut column = Column { role, name: title.clone(), title, is_numeric: false };
            unit.into_iter().for_each(|unit| column.set_unit(unit));
            column
        };
        let columns = names.iter().enumerate().map(column).collect();
        let Titles { stamp_words, delimiter, .. } = *line;
        let is_tabbed = line.line.trim_end().split('\t').count() == names.len();
        Self {
            tool,
            columns,
            entity,
            stamp_words,
            delimiter,
            is_tabbed,
            is_given: false,
            layout: Layout::default(),
        }
    }

    pub fn is_entity(&self, cell: &str) -> bool {
        match self.tool {
            Tool::Dcgmi => dcgmi::entity_of(cell) == Some(cell),
            Tool::Smi => cells::is_index(cell),
        }
    }

    /// What separates the cells of a row, unless that is white space.
    pub fn delimiter_in(&self, row: &str) -> Option<char> {
        let has_tabs = || {
            let cells = cells::split(row, Some('\t'));
            cells.len() == self.columns.len() && self.is_entity(cells[self.entity])
        };
        let delimiter = if self.is_given { cells::delimiter_of(row) } else { self.delimiter };
        delimiter.or_else(|| (self.is_tabbed && has_tabs()).then_some('\t'))
    }

    /// Applies nvidia-smi's line of units. Returns false if that has another number of columns.
    pub fn set_units(&mut self, units: &Titles) -> bool {
        if self.tool != Tool::Smi || units.cells.len() != self.columns.len() {
            return false;
        }
        for (column, unit) in self.columns.iter_mut().zip(&units.cells).filter(|it| it.0.role == Role::Value)
        {
            match unit.to_ascii_lowercase().as_str() {
                "" => {}
                "id" | "idx" => column.role = Role::Instance,
                _ => column.set_unit(unit),
            }
        }
        true
    }

    /// Keeps what is known of the columns when a header is repeated.
    pub fn inherit(&mut self, earlier: &Self) {
        for (column, old) in self.columns.iter_mut().zip(&earlier.columns) {
            column.is_numeric |= old.is_numeric && old.title == column.title;
        }
    }
}
