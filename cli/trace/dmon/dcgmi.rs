//! Finds the entity and the cells in a row of `dcgmi dmon`, whose table has fixed widths. A cell may be blank
//! or hold spaces, and a long entity may run into the first value.

use std::ops::Range;

use super::cells::{Value, end_in, is_index, start_in};

/// The first word of each kind of entity. `CPU Core 7`, `GPU 0 LINK 1` and `SW 0 LINK 1` have further words.
const KINDS: [&str; 11] =
    ["GPU", "GPU-I", "GPU-CI", "vGPU", "Switch", "SW", "LINK", "CPU", "CX", "ConnectX", "UNKNOWN"];

/// The narrowest entity column of a left-aligned table, which DCGM 2.4 introduced. Releases with this width
/// may close the gap that a missing value leaves. Those with a wider column keep the gap.
const NARROWEST_ENTITY: usize = 10;

/// The word that starts with the last number of a row's entity.
fn number_of(row: &str) -> Option<&str> {
    let mut words = row.split_whitespace();
    words.next().filter(|kind| KINDS.iter().any(|it| it.eq_ignore_ascii_case(kind)))?;
    match (words.next()?, words.next(), words.next()) {
        (core, number, _) if core.eq_ignore_ascii_case("core") => number,
        (owner, Some(link), number) if is_index(owner) && link.eq_ignore_ascii_case("link") => number,
        (number, ..) => Some(number),
    }
}

/// The entity at the start of a row, if white space or nothing follows it.
pub fn entity_of(row: &str) -> Option<&str> {
    number_of(row).filter(|it| is_index(it)).map(|number| &row[..end_in(row, number)])
}

/// Whether a line starts with an entity, which may have run into the first value.
pub fn is_row(line: &str) -> bool {
    number_of(line).is_some_and(|it| it.trim_end_matches("N/A").parse::<f64>().is_ok())
}

/// Splits at white space, except that a text goes on over single spaces.
fn phrases(text: &str) -> Vec<&str> {
    let mut cells = Vec::<&str>::with_capacity(16);
    for word in text.split_whitespace() {
        let is_text = |cell: &str| cell.starts_with(char::is_alphabetic) && !cell.starts_with("N/");
        match cells.last_mut() {
            Some(last) if is_text(last) && &text[end_in(text, last)..start_in(text, word)] == " " => {
                *last = &text[start_in(text, last)..end_in(text, word)]
            }
            _ => cells.push(word),
        }
    }
    cells
}

/// An entity, and a cell for each column after it.
type Reading<'a> = (&'a str, Vec<&'a str>);

/// Where a header has the titles that follow the entity's.
#[derive(Clone, Default)]
pub struct Layout {
    /// Counted from the start of `#Entity` in a left-aligned table, and from its end in a right-aligned one.
    titles: Vec<Range<usize>>,
    is_right_aligned: bool,
    /// The header's length, if it has kept the spaces that pad its last title.
    padded_length: Option<usize>,
}

impl Layout {
    /// `entity` and `titles` are parts of `header`.
    pub fn new(header: &str, entity: &str, titles: &[&str]) -> Self {
        let before = &header[..start_in(header, entity)];
        let is_right_aligned = before.ends_with("# ");
        let origin =
            if is_right_aligned { end_in(header, entity) } else { before.trim_end_matches('#').len() };
        Self {
            titles: titles
                .iter()
                .map(|it| start_in(header, it) - origin..end_in(header, it) - origin)
                .collect(),
            is_right_aligned,
            padded_length: header.ends_with("  ").then(|| header.len() - origin),
        }
    }

    /// Returns `None` unless the row has exactly one reading. `row` starts with the entity.
    pub fn read<'a>(&self, row: &'a str) -> Option<Reading<'a>> {
        let counted = |split: fn(&'a str) -> Vec<&'a str>| {
            let entity = entity_of(row)?;
            Some((entity, split(&row[entity.len()..]))).filter(|it| it.1.len() == self.titles.len())
        };
        let placed = || match self.is_right_aligned {
            _ if row.contains('\t') => None,
            true => self.by_ends(row),
            false => self.by_starts(row),
        };
        // The padding may have been squeezed out. Two texts in a row could then be the words of one.
        let is_plain = |(_, cells): &Reading| {
            !cells.windows(2).any(|pair| pair.iter().all(|it| Value::of(it) == Value::Text))
        };
        counted(phrases)
            .or_else(placed)
            .or_else(|| counted(|text| text.split_whitespace().collect()).filter(is_plain))
    }

    /// Whether an entity is wider than its column, so that its last digits may belong to the first value.
    pub fn overflows(&self, entity: &str) -> bool {
        let width = self.titles.first().map_or(0, |it| it.start);
        !self.is_right_aligned && (NARROWEST_ENTITY..entity.len()).contains(&width)
    }

    fn by_ends<'a>(&self, row: &'a str) -> Option<Reading<'a>> {
        let entity = entity_of(row)?;
        let rest = &row[entity.len()..];
        let cells = self.place(phrases(rest), |cell, title| end_in(rest, cell) == title.end)?;
        (rest.len() >= self.titles.last()?.end).then_some((entity, cells))
    }

    /// An entity that is wider than its column shifts the row, and nothing marks where its number ends.
    /// So this tries each place.
    fn by_starts<'a>(&self, row: &'a str) -> Option<Reading<'a>> {
        let (width, last, number) = (self.titles.first()?.start, self.titles.last()?.start, number_of(row)?);
        let has_leading_zero = |text: &str| matches!(text.as_bytes(), [b'0', b'0'..=b'9', ..]);
        let ending_after = |digits: usize| {
            let index = number.get(..digits).filter(|it| is_index(it) && !has_leading_zero(it))?;
            let (entity, rest) = row.split_at(end_in(row, index));
            if digits < number.len()
                && (entity.len() < width || rest.starts_with('.') || has_leading_zero(rest))
            {
                return None;
            }
            let shift = entity.len().saturating_sub(width);
            let cells =
                self.place(phrases(rest), |cell, title| start_in(row, cell) == title.start + shift)?;
            // Otherwise a short row was cut, or its values were moved into the gaps.
            let may_end_early = width > NARROWEST_ENTITY && self.padded_length.is_none();
            let length = row.len() - shift;
            (length > last || may_end_early).then_some((length, (entity, cells)))
        };
        let mut readings = Vec::from_iter((1..=number.len().min(10)).filter_map(ending_after));
        if readings.len() > 1 {
            readings.retain(|(length, _)| row.ends_with(' ') && Some(*length) == self.padded_length);
        }
        readings.pop().filter(|_| width >= NARROWEST_ENTITY).map(|(_, reading)| reading)
    }

    /// Puts each cell under its title, and blanks under the others. Fails if a cell is under none.
    fn place<'a>(
        &self,
        cells: Vec<&'a str>,
        is_under: impl Fn(&str, &Range<usize>) -> bool,
    ) -> Option<Vec<&'a str>> {
        let mut cells = cells.into_iter().peekable();
        let under = |title| cells.next_if(|cell| is_under(cell, title)).unwrap_or_default();
        let placed = self.titles.iter().map(under).collect();
        cells.next().is_none().then_some(placed)
    }
}
