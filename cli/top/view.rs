//! Draws one update. A narrow terminal loses the columns that matter least.

use gpuferry_client::Route;
use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::{Style, Stylize},
    text::{Line, Span, Text},
    widgets::{Row as TableRow, Table, TableState},
};

use super::keys::Keys;
use super::model::{Cache, Kind, Row, Screen};
use crate::observe::{UNFINISHED, amount, short_time, unfinished_row};
use crate::print::comma_list;
use crate::steering::{describe_controls, short_pids};

/// A transfer that has made no progress for this long is highlighted.
const STALLED_NS: u64 = 5_000_000_000;

/// The width of names in a narrow terminal, which holds a whole Slurm job id.
const NARROW_NAME: u16 = 14;

/// A column's title, its width, whether it holds numbers and is aligned right, and the function that gives its text.
struct Column(&'static str, u16, bool, fn(&Row) -> String);

fn percent(row: &Row, index: usize) -> String {
    row.time_split().map_or("-".into(), |split| format!("{:.0}%", split[index] * 100.0))
}

const ID: Column =
    Column("ID", 8, false, |row| row.job.as_ref().map_or("-".into(), |job| format!("{:.8}", job.id)));
const USER: Column = Column("USER", 8, false, |row| row.user.clone());
const PID: Column =
    Column("PID", 10, false, |row| row.job.as_ref().map_or("-".into(), |job| short_pids(job, 1)));
const READ: Column = Column("READ/s", 6, true, |row| amount(row.rates[0], 1024.0));
const WRITE: Column = Column("WRITE/s", 7, true, |row| amount(row.rates[1], 1024.0));
const OUTSIDE: Column =
    Column("OUTSIDE", 7, true, |row| row.outside.map_or(String::new(), |it| amount(it, 1024.0)));
const OPS: Column = Column("OPS/s", 6, true, |row| amount(row.transfers_per_second, 1000.0));
const QUEUE: Column = Column("QUEUE", 5, true, |row| amount(row.unfinished as f64, 1000.0));
const P50: Column = Column("P50", 6, true, |row| row.latency.map_or("-".into(), |it| short_time(it[0])));
const P99: Column = Column("P99", 6, true, |row| row.latency.map_or("-".into(), |it| short_time(it[1])));
const SHARE: Column = Column("SHARE", 5, true, |row| percent(row, 0));
const DRIVE: Column = Column("DRIVE", 5, true, |row| percent(row, 1));
const COPY: Column = Column("COPY", 4, true, |row| percent(row, 2));
const MOST_TIME: Column = Column("MOST TIME", 12, false, |row| {
    row.slowest.map_or("-".into(), |(stage, share)| format!("{stage} {:.0}%", share * 100.0))
});
const ROUTE: Column = Column("ROUTE", 6, false, |row| {
    match Vec::from_iter(row.routes.iter().filter(|&&it| it != Route::Auto))[..] {
        [] => "-".into(),
        [only] => only.to_string(),
        _ => "mixed".into(),
    }
});
const POOL: Column = Column("POOL", 7, false, |row| {
    row.pool.map_or(String::new(), |[used, all]| format!("{}/{}M", used >> 20, all >> 20))
});
const NOTES: Column = Column("NOTES", 0, false, |row| {
    let controls = row.job.as_ref().and_then(|job| job.controls).map(describe_controls);
    let failed = (row.errors > 0).then(|| format!("{} failed", row.errors));
    let fallbacks = row.fallbacks.iter().map(|(kind, count)| format!("{kind} {count}"));
    comma_list(controls.filter(|it| !it.is_empty()).into_iter().chain(failed).chain(fallbacks))
});

/// A table's title, and its columns in a terminal of this width.
fn columns_of(kind: Kind, width: u16) -> (&'static str, &'static [Column]) {
    match (kind, width) {
        (Kind::Job, ..100) => ("JOB", &[PID, READ, WRITE, QUEUE, SHARE, DRIVE, COPY, NOTES]),
        (Kind::Job, ..150) => {
            ("JOB", &[USER, PID, READ, WRITE, QUEUE, P99, SHARE, DRIVE, COPY, ROUTE, NOTES])
        }
        (Kind::Job, _) => (
            "JOB",
            &[ID, USER, PID, READ, WRITE, OPS, QUEUE, P50, P99, SHARE, DRIVE, COPY, MOST_TIME, ROUTE, NOTES],
        ),
        (Kind::Drive, ..100) => ("DRIVE", &[READ, WRITE, OUTSIDE, QUEUE, P99, MOST_TIME, ROUTE, POOL, NOTES]),
        (Kind::Drive, _) => {
            ("DRIVE", &[READ, WRITE, OUTSIDE, OPS, QUEUE, P50, P99, MOST_TIME, ROUTE, POOL, NOTES])
        }
        (Kind::Memory, ..100) => ("MEMORY", &[READ, WRITE, QUEUE, P99, MOST_TIME, ROUTE, NOTES]),
        (Kind::Memory, _) => ("MEMORY", &[READ, WRITE, OPS, QUEUE, P50, P99, MOST_TIME, ROUTE, NOTES]),
    }
}

pub fn draw(frame: &mut Frame, screen: &Screen, keys: &Keys) {
    let kinds = [Kind::Job, Kind::Drive, Kind::Memory];
    let [area, last_line] =
        Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(frame.area());
    let (text, is_question) = keys.line();
    frame.render_widget(if is_question { text.bold() } else { Span::raw(text) }, last_line);
    let rows = |kind| screen.tables.get(&kind).map_or(&[][..], Vec::as_slice);
    // Each table may take a quarter of the height, and the unfinished work has the rest.
    let max_height = frame.area().height.saturating_sub(4) / 4;
    let height = |kind| Constraint::Length((rows(kind).len() as u16).saturating_add(1).min(max_height));
    let [job, drive, memory] = kinds.map(height);
    let [title, jobs, drives, memories, rest] = Layout::vertical([
        Constraint::Length(1 + u16::from(screen.cache.is_some())),
        job,
        drive,
        memory,
        Constraint::Fill(1),
    ])
    .spacing(1)
    .areas(area);

    let mut heading = vec!["gpuferry top ".bold()];
    heading.extend(screen.daemons.iter().map(|(name, is_up)| {
        if *is_up { Span::raw(format!(" {name}")) } else { format!(" {name} (away)").red() }
    }));
    heading.push(Span::raw(format!("   {} unfinished", screen.unfinished_count)));
    heading.extend((screen.missed > 0).then(|| format!("   {} completions missed", screen.missed).yellow()));
    let lines = [Line::from(heading)].into_iter().chain(screen.cache.as_ref().map(cache_line));
    frame.render_widget(Text::from_iter(lines), title);
    for (kind, area) in kinds.into_iter().zip([jobs, drives, memories]) {
        draw_groups(frame, area, kind, rows(kind), (kind == Kind::Job).then(|| keys.row(screen)));
    }
    draw_unfinished(frame, rest, screen);
}

fn cache_line(cache: &Cache) -> Line<'_> {
    let bytes = |value: u64| amount(value as f64, 1024.0);
    let [hit, shared, fill, evict] = cache.rates.map(|rate| amount(rate, 1024.0));
    let failing = cache.directories.values().filter(|directory| !directory.problem.is_empty()).count();
    let used = bytes(cache.directories.values().map(|directory| directory.used_bytes).sum());
    let rates = format!(" hit/s {hit} shared/s {shared} fill/s {fill} evict/s {evict}");
    let mut spans = vec!["cache".bold()];
    spans.extend((failing > 0).then(|| format!(" {failing} failing").red()));
    spans.push(format!("{rates} saved {} used {used}", bytes(cache.saved)).into());
    spans.into()
}

fn draw_groups(frame: &mut Frame, area: Rect, kind: Kind, rows: &[Row], chosen: Option<usize>) {
    let (title, columns) = columns_of(kind, area.width);
    let cells = |name: String, text: &dyn Fn(&Column) -> String| {
        let cell = |column: &Column| {
            if column.2 { Line::from(text(column)).right_aligned() } else { text(column).into() }
        };
        TableRow::new([Line::from(name)].into_iter().chain(columns.iter().map(cell)))
    };
    let hidden = rows.len().saturating_sub(area.height.saturating_sub(1).into());
    let title = if hidden > 0 { format!("{title} (+{hidden})") } else { title.into() };
    let longest = rows.iter().map(|row| &row.name).chain([&title]).map(|name| name.chars().count()).max();
    let header = cells(title, &|column| column.0.into());
    let body = rows.iter().map(|row| {
        let style = match row.errors {
            0 if row.fallbacks.is_empty() => Style::new(),
            0 => Style::new().yellow(),
            _ => Style::new().red(),
        };
        cells(row.name.clone(), &|column| column.3(row)).style(style)
    });
    let widest = if area.width < 100 { NARROW_NAME } else { (area.width / 7).min(42) };
    let name = Constraint::Length(longest.unwrap_or(0).min(widest.into()) as u16);
    let widths =
        columns.iter().map(|it| if it.1 == 0 { Constraint::Fill(1) } else { Constraint::Length(it.1) });
    let table = Table::new(body, [name].into_iter().chain(widths)).header(header.reversed());
    let table = table.row_highlight_style(Style::new().bold()).highlight_symbol(">");
    frame.render_stateful_widget(table, area, &mut TableState::new().with_selected(chosen));
}

fn draw_unfinished(frame: &mut Frame, area: Rect, screen: &Screen) {
    let is_wide = area.width >= 100;
    let widths = [6, 6, 7, if is_wide { 20 } else { NARROW_NAME }, 8, if is_wide { 21 } else { 5 }];
    let room = usize::from(area.width.saturating_sub(widths.iter().map(|width| width + 1).sum()));
    let body = screen.unfinished.iter().take(area.height.into()).map(|it| {
        let mut cells = unfinished_row(it);
        // Truncate a long path on the left, since its end is more informative.
        if let Some(excess @ 1..) = cells[6].chars().count().checked_sub(room) {
            cells[6] = String::from_iter(['…'].into_iter().chain(cells[6].chars().skip(excess + 1)));
        }
        let style = if it.idle_ns >= STALLED_NS { Style::new().red().bold() } else { Style::new() };
        TableRow::new(cells).style(style)
    });
    let widths = widths.map(Constraint::Length).into_iter().chain([Constraint::Fill(1)]);
    frame.render_widget(Table::new(body, widths).header(TableRow::new(UNFINISHED).reversed()), area);
}

#[cfg(test)]
mod tests {
    use gpuferry_client::proto;
    use ratatui::{Terminal, backend::TestBackend};

    use super::*;

    #[test]
    fn eighty_columns_hold_what_matters_and_no_size_panics() {
        let row = Row {
            name: "train".into(),
            rates: [5e9, 0.0],
            latency: Some([2000, 3_500_000]),
            slowest: Some(("storage", 1.0)),
            routes: [Route::Staged].into(),
            fallbacks: [("no_gds".into(), 3)].into(),
            pool: Some([16 << 20, 64 << 20]),
            outside: Some(3e8),
            ..Row::default()
        };
        let job = proto::Job {
            processes: [4194303, 4194304].map(|pid| proto::Process { pid, ..Default::default() }).into(),
            recent_times: Some(proto::JobTimes { share_ns: 61, drive_ns: 27, copy_ns: 12 }),
            controls: Some(proto::JobControls { bytes_per_second: 100 << 20, ..Default::default() }),
            ..Default::default()
        };
        let job = Row { name: "a long name of a job".into(), job: Some(job), ..Row::default() };
        let stuck = proto::Unfinished {
            path: b"/a/long/way/down/to/the/files/of/step\x1b[2J".into(),
            age_ns: 41e9 as u64,
            ..Default::default()
        };
        let failing =
            proto::CacheDirectory { used_bytes: 1 << 40, problem: "full".into(), ..Default::default() };
        let screen = Screen {
            tables: [(Kind::Job, vec![job]), (Kind::Drive, vec![row])].into(),
            unfinished: vec![stuck],
            cache: Some(Cache {
                rates: [9e9; 4],
                saved: 3 << 40,
                directories: [(Vec::new(), failing)].into(),
            }),
            ..Screen::default()
        };
        let text = |width, height| {
            let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
            terminal.draw(|frame| draw(frame, &screen, &Keys::default())).unwrap();
            terminal.backend().to_string()
        };
        for part in [
            "train",
            "4.7G",
            "3.5ms",
            "storage 100%",
            "staged",
            "16/64M",
            "no_gds 3",
            "41s",
            "286M",
            "4194303+1",
            "61%   27%  12% 100M/s",
            "l limit",
            "cache 1 failing hit/s 8.4G",
            "saved 3.0T",
            r"step\u{1b}[2J",
        ] {
            assert!(text(80, 24).contains(part), "{part} is missing from\n{}", text(80, 24));
        }
        assert!(!text(80, 24).contains("2.0us") && text(160, 50).contains("2.0us"));
        (1..60).for_each(|size| drop(text(size, size / 4)));
    }
}
