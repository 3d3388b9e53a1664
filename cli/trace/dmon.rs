//! Parses the output of `dcgmi dmon` and `nvidia-smi dmon`, a line at a time. It does no I/O.

use std::{collections::HashMap, ops::Range};

use jiff::{Timestamp, civil, tz::TimeZone};

use super::time::{Time, scaled};

/// A cap on distinct entities, above what any host has, so that a corrupt log cannot fill memory.
pub const MAX_ENTITIES: usize = 4096;

/// The starts of lines that the tools print beside their tables.
const BANNERS: [&str; 9] = [
    "started host engine",
    "host engine",
    "nv-hostengine",
    "dmon was stopped",
    "error setting watches",
    "warning",
    "nohup:",
    "^c",
    "terminated",
];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Tool {
    Dcgmi,
    Smi,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Role {
    Entity,
    Timestamp,
    Date,
    Clock,
    Value,
}

struct Column {
    role: Role,
    name: String,
    /// Where its title is in the line.
    place: Range<usize>,
}

/// When a row was printed, as far as the log tells.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stamp {
    Exact(Time),
    Local(Option<civil::Date>, civil::Time),
    /// The row has no time, and belongs to this round of samples.
    Round(u64),
}

pub struct Row<'a> {
    pub tool: Tool,
    /// Such as "GPU 0" or "GPU-I 1".
    pub entity: &'a str,
    pub stamp: Stamp,
    /// What is wrong with a value that was left out.
    pub warning: Option<String>,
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

    /// The number of the GPU that the row describes, or whose link it describes.
    pub fn gpu(&self) -> Option<u32> {
        self.entity.strip_prefix("GPU ")?.split(' ').next()?.parse().ok()
    }
}

#[derive(Default)]
pub struct Parser {
    tool: Option<Tool>,
    columns: Vec<Column>,
    /// The round in which each entity was last seen.
    seen: HashMap<String, u64>,
    round: u64,
    /// Whether the parser is inside a multi-line warning, which lasts until the next header or row.
    in_banner: bool,
    entity: String,
    values: Vec<Option<f64>>,
}

type Word<'a> = (Range<usize>, &'a str);

fn words(line: &str) -> Vec<Word<'_>> {
    let start = |word: &str| word.as_ptr() as usize - line.as_ptr() as usize;
    line.split_whitespace().map(|word| (start(word)..start(word) + word.len(), word)).collect()
}

fn is_index(word: &str) -> bool {
    (1..=9).contains(&word.len()) && word.bytes().all(|byte| byte.is_ascii_digit())
}

/// How many leading words name an entity of dcgmi: its kind, its number, and perhaps a link and its number.
fn entity_length(words: &[Word]) -> Option<usize> {
    let number = words.iter().take(3).position(|(_, word)| is_index(word)).filter(|&at| at > 0)?;
    let kind = words[0].1.to_ascii_lowercase();
    let is_known = ["gpu", "vgpu", "switch", "cpu", "link", "connectx"].iter().any(|it| kind.starts_with(it));
    let has_link = matches!(&words[number + 1..], [(_, link), (_, id), ..] if link.eq_ignore_ascii_case("link") && is_index(id));
    (is_known
        && words[..number].iter().all(|(_, word)| {
            word.len() <= 16 && word.bytes().all(|it| it.is_ascii_alphabetic() || it == b'-')
        }))
    .then_some(number + if has_link { 3 } else { 1 })
}

/// Parses seconds (or a smaller unit) since the epoch, or a date and time, which is local if it has no zone.
pub fn parse_time(text: &str) -> Option<Time> {
    let by_size = |seconds: i64| {
        scaled(text, [1e11, 1e14, 1e17].iter().filter(|&&limit| (seconds as f64) < limit).count() as u32 * 3)
    };
    let written = || text.parse().ok().or_else(|| TimeZone::system().to_timestamp(text.parse().ok()?).ok());
    scaled(text, 0)
        .map_or_else(|| written().and_then(|it: Timestamp| it.as_nanosecond().try_into().ok()), by_size)
        .filter(|&it| it >= 0)
}

fn parse_value(word: &str) -> Result<Option<f64>, ()> {
    // DCGM's sentinels for "no value" are sometimes printed as plain numbers.
    let is_blank =
        |value: f64| value >= 9.2e18 || (140_737_488_355_328.0..140_737_488_355_336.0).contains(&value);
    match word.parse::<f64>() {
        Ok(value) => Ok(Some(value).filter(|&it| it.is_finite() && !is_blank(it))),
        Err(_)
            if word.ends_with("...")
                || ["-", "n/a", "n/w", "na", "[n/a]"].iter().any(|it| word.eq_ignore_ascii_case(it)) =>
        {
            Ok(None)
        }
        Err(_) => Err(()),
    }
}

impl Parser {
    pub fn has_header(&self) -> bool {
        self.tool.is_some()
    }

    /// Parses a line. Returns `None` for a header, a banner or a blank line, and the reason if it is
    /// unreadable.
    pub fn line(&mut self, line: &str) -> Result<Option<Row<'_>>, String> {
        let words = words(line);
        let Some((_, first)) = words.first() else { return Ok(None) };
        // A header may be preceded by a timestamp, if a wrapper script stamps every line.
        if let Some(at) = words.iter().take(3).position(|(_, word)| word.starts_with('#')) {
            self.header(&words, at);
            return Ok(None);
        }
        if words.iter().take(3).any(|(_, word)| word.eq_ignore_ascii_case("id"))
            && !words.iter().any(|(_, it)| it.starts_with("GPU"))
        {
            return Ok(None);
        }
        let text = line.trim_start();
        if first.starts_with(|c: char| !c.is_ascii_digit())
            && BANNERS
                .iter()
                .any(|it| text.get(..it.len()).is_some_and(|start| start.eq_ignore_ascii_case(it)))
        {
            self.in_banner = first.to_ascii_lowercase().starts_with("warning");
            return Ok(None);
        }
        let Some(tool) = self.tool else {
            return entity_length(&words)
                .map_or(Ok(None), |_| Err("this row comes before any header".into()));
        };
        match self.row(tool, &words) {
            Err(_) if self.in_banner => Ok(None),
            Err(why) => Err(why),
            Ok((stamp, warning)) => {
                self.in_banner = false;
                let Self { entity, columns, values, .. } = self;
                Ok(Some(Row { tool, entity, stamp, warning, columns, values }))
            }
        }
    }

    fn header(&mut self, words: &[Word], hash: usize) {
        let titles = words[hash..].iter().map(|(place, word)| (place.clone(), word.trim_start_matches('#')));
        let mut titles: Vec<_> = titles.filter(|(_, word)| !word.is_empty()).collect();
        let has = |wanted: &[&str]| {
            titles.iter().take(3).position(|(_, word)| wanted.iter().any(|it| word.eq_ignore_ascii_case(it)))
        };
        if self.tool == Some(Tool::Smi) && has(&["idx"]).is_some() {
            for (column, (_, unit)) in self.columns.iter_mut().skip(hash).zip(&titles) {
                if column.role == Role::Value && !column.name.ends_with(')') {
                    column.name += &format!(" ({unit})");
                }
            }
            return;
        }
        let is_title =
            |word: &str| word.bytes().all(|it| it.is_ascii_alphanumeric() || b"_-/%".contains(&it));
        let (tool, entity) = match (has(&["entity", "entityid"]), has(&["gpu"])) {
            (Some(at), _) => (Tool::Dcgmi, at),
            (None, Some(at)) if titles[at].1 == "gpu" => (Tool::Smi, at),
            _ => return,
        };
        let role = |index, word: &str| match word.to_ascii_lowercase().as_str() {
            _ if index == entity => Role::Entity,
            "timestamp" => Role::Timestamp,
            "date" => Role::Date,
            "time" => Role::Clock,
            _ => Role::Value,
        };
        // Ignore a comment that only happens to contain the entity's title.
        if !titles.iter().all(|(_, word)| is_title(word))
            || titles[..entity].iter().any(|(_, word)| role(usize::MAX, word) == Role::Value)
        {
            return;
        }
        if titles.get(entity + 1).is_some_and(|(_, word)| word.eq_ignore_ascii_case("id")) {
            titles.remove(entity + 1);
        }
        let stamps: &[Role] = [&[][..], &[Role::Timestamp], &[Role::Date, Role::Clock]][hash];
        let column = |role, name: &str, place| Column { role, name: name.into(), place };
        let before = stamps.iter().zip(words).map(|(&role, (place, _))| column(role, "", place.clone()));
        let titled = (0..).zip(titles).map(|(index, (place, word))| column(role(index, word), word, place));
        (self.tool, self.columns, self.in_banner) = (Some(tool), before.chain(titled).collect(), false);
    }

    fn row(&mut self, tool: Tool, words: &[Word]) -> Result<(Stamp, Option<String>), String> {
        let at = self.columns.iter().position(|it| it.role == Role::Entity).unwrap_or(0);
        let rest = words.get(at..).unwrap_or_default();
        let length = if tool == Tool::Dcgmi {
            entity_length(rest)
        } else {
            rest.first().filter(|it| is_index(it.1)).map(|_| 1)
        };
        let length = length.ok_or("it is not a row: it does not start with a GPU")?;
        self.entity.clear();
        self.entity += if tool == Tool::Smi { "GPU " } else { "" };
        self.entity.extend(rest[..length].iter().flat_map(|(_, word)| [" ", word]).skip(1));

        // Count the row toward its round first, even if its cells turn out to be unreadable.
        let is_full = self.seen.len() >= MAX_ENTITIES;
        match self.seen.get_mut(&self.entity) {
            Some(round) => {
                self.round += u64::from(*round == self.round);
                *round = self.round;
            }
            None if is_full => {
                return Err(format!("the log names over {MAX_ENTITIES} entities"));
            }
            None => drop(self.seen.insert(self.entity.clone(), self.round)),
        }

        let (titled, given) = (&self.columns[at + 1..], &rest[length..]);
        let cells = line_up(titled, given)
            .ok_or_else(|| format!("it has {} cells for {} columns", given.len(), titled.len()))?;
        let cells = words[..at].iter().map(|it| Some(it.1)).chain([None]).chain(cells);
        let (mut stamp, mut date, mut warning) = (Stamp::Round(self.round), None, None);
        self.values.clear();
        for (column, cell) in self.columns.iter().zip(cells) {
            let (text, mut value) = (cell.unwrap_or_default(), None);
            let no_time = || format!("'{text:.40}' is not a time");
            match column.role {
                Role::Entity => {}
                Role::Timestamp => stamp = Stamp::Exact(parse_time(text).ok_or_else(no_time)?),
                Role::Date => date = Some(text.parse().map_err(|_| no_time())?),
                Role::Clock => stamp = Stamp::Local(date, text.parse().map_err(|_| no_time())?),
                Role::Value => match cell.map_or(Ok(None), parse_value) {
                    Ok(number) => value = number,
                    Err(()) => {
                        warning = Some(format!("{} is '{text:.40}', which is not a number", column.name))
                    }
                },
            }
            self.values.push(value);
        }
        Ok((stamp, warning))
    }
}

/// Assigns the cells to columns. If some are blank, each of the others must start or end where a title does.
fn line_up<'a>(columns: &[Column], cells: &[Word<'a>]) -> Option<Vec<Option<&'a str>>> {
    if cells.len() >= columns.len() {
        return (cells.len() == columns.len()).then(|| cells.iter().map(|cell| Some(cell.1)).collect());
    }
    let by = |edge: fn(&Range<usize>) -> usize| {
        let under = |title: &Column| cells.iter().find(|cell| edge(&cell.0) == edge(&title.place));
        let found = Vec::from_iter(columns.iter().map(|title| under(title).map(|cell| cell.1)));
        (found.iter().flatten().count() == cells.len()).then_some(found)
    };
    by(|place| place.start).or_else(|| by(|place| place.end))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Each row or warning as text.
    fn parse(log: &str) -> Vec<String> {
        let mut parser = Parser::default();
        let describe = |row: Row| {
            let values = String::from_iter(row.values().map(|(name, value)| format!(" {name}={value}")));
            format!("{} {:?}{values}{}", row.entity, row.stamp, if row.warning.is_some() { " !" } else { "" })
        };
        log.lines()
            .filter_map(|line| parser.line(line).map_or(Some("!".into()), |row| row.map(describe)))
            .collect()
    }

    #[test]
    fn every_spelling_of_the_header_is_read() {
        for header in [
            "# Entity  SMACT  POWER\n  Id   W",
            "#Entity SMACT POWER\nID  W",
            "# EntityId SMACT POWER",
            "# Entity Id SMACT POWER",
        ] {
            let log = format!(
                "Started host engine version 1\n{header}\nGPU 0 0.5 N/A\nGPU-I 1 N/W 70\n\n{header}\nGPU 0 1 12...\nWARNING: two\n lines\n\
                GPU 0 LINK 1 2 3\nCPU Core 7 x 4\n# gpu 0 was reset, it seems\nGPU-I 1 1 2 3\nGPU-I 1 5 6\nwhat\ndmon was stopped due to a signal"
            );
            let expected = [
                "GPU 0 Round(0) SMACT=0.5",
                "GPU-I 1 Round(0) POWER=70",
                "GPU 0 Round(1) SMACT=1",
                "GPU 0 LINK 1 Round(1) SMACT=2 POWER=3",
                "CPU Core 7 Round(1) POWER=4 !",
                "!",
                "GPU-I 1 Round(2) SMACT=5 POWER=6",
                "!",
            ];
            assert_eq!(parse(&log), expected, "{header}");
        }
    }

    #[test]
    fn a_blank_cell_is_placed_by_its_column_or_refused() {
        let log = "#Entity   AAAAA   BBBBB   CCCCC\nGPU 0     1               3\nGPU 1                 2       3\nGPU 2 1 3";
        assert_eq!(parse(log), ["GPU 0 Round(0) AAAAA=1 CCCCC=3", "GPU 1 Round(0) BBBBB=2 CCCCC=3", "!"]);
    }

    #[test]
    fn times_are_found_wherever_they_are() {
        for log in [
            "# Entity A TIMESTAMP\nGPU 0 1 1700000000.25",
            "#TIMESTAMP Entity A\n1700000000250 GPU 0 1",
            "1700000000.1 #Entity A\n1700000000.2 ID\n1700000000.25 GPU 0 1",
            "# Entity TIMESTAMP A\nGPU 0 2023-11-14T22:13:20.25Z 1",
        ] {
            assert_eq!(parse(log), ["GPU 0 Exact(1700000000250000000) A=1"], "{log}");
        }
        let smi = "#Date Time gpu pwr sm\n#YYYYMMDD HH:MM:SS Idx W %\n 20240102 03:04:05 7 - 99";
        assert_eq!(parse(smi), ["GPU 7 Local(Some(2024-01-02), 03:04:05) sm (%)=99"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 4000, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]
        #[test]
        fn no_text_panics_or_gives_a_value_that_json_lacks(
            log in "((# ?)?(Entity|gpu|Idx|ID|TIMESTAMP|Date|Time|GPU|GPU-I|LINK|N/A|nan|inf|-|é|[0-9]{1,21}|[0-9:.e-]{1,9}|\\PC)( {1,3}|\n)){0,60}"
        ) {
            let mut parser = Parser::default();
            for line in "# Entity A\n".lines().take(log.len() % 2).chain(log.lines()) {
                if let Ok(Some(row)) = parser.line(line) {
                    prop_assert!(row.values().all(|(_, value)| value.is_finite()));
                }
            }
        }
    }
}
