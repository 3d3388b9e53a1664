//! Draws one update. A narrow terminal loses the columns that matter least.

use gpuferry_client::Route;
use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::{Style, Stylize},
    text::{Line, Span, Text},
    widgets::{Row as TableRow, Table},
};

use super::model::{Cache, Kind, Row, Screen};
use crate::observe::{UNFINISHED, short_time, unfinished_row};
use crate::print::comma_list;

/// A transfer that has made no progress for this long is highlighted.
const STALLED_NS: u64 = 5_000_000_000;

/// The width of names in a narrow terminal, which holds a whole Slurm job id.
const NARROW_NAME: u16 = 14;

/// A column's title, its width, the narrowest terminal that shows it, and the function that gives its text.
struct Column(&'static str, u16, u16, fn(&Row) -> String);

/// The first columns hold numbers, and are aligned right.
const NUMBERS: usize = 6;
const COLUMNS: [Column; 10] =
    [
        Column("READ/s", 6, 0, |row| amount(row.rates[0], 1024.0)),
        Column("WRITE/s", 7, 0, |row| amount(row.rates[1], 1024.0)),
        Column("OPS/s", 6, 100, |row| amount(row.transfers_per_second, 1000.0)),
        Column("QUEUE", 5, 0, |row| amount(row.unfinished as f64, 1000.0)),
        Column("P50", 6, 100, |row| row.latency.map_or("-".into(), |it| short_time(it[0]))),
        Column("P99", 6, 0, |row| row.latency.map_or("-".into(), |it| short_time(it[1]))),
        Column("MOST TIME", 12, 0, |row| {
            row.slowest.map_or("-".into(), |(stage, share)| format!("{stage} {:.0}%", share * 100.0))
        }),
        Column("ROUTE", 6, 0, |row| {
            match Vec::from_iter(row.routes.iter().filter(|&&it| it != Route::Auto))[..] {
                [] => "-".into(),
                [only] => only.to_string(),
                _ => "mixed".into(),
            }
        }),
        Column("POOL", 7, 0, |row| {
            row.pool.map_or(String::new(), |[used, all]| format!("{}/{}M", used >> 20, all >> 20))
        }),
        Column("TROUBLE", 0, 0, |row| {
            let failed = (row.errors > 0).then(|| format!("{} failed", row.errors));
            let fallbacks = row.fallbacks.iter().map(|(kind, count)| format!("{kind} {count}"));
            comma_list(failed.into_iter().chain(fallbacks))
        }),
    ];

fn amount(value: f64, step: f64) -> String {
    let power = (1..5).take_while(|&power| value >= 999.5 * step.powi(power - 1)).count();
    let (scaled, unit) = (value / step.powi(power as i32), ["", "K", "M", "G", "T"][power]);
    if value == 0.0 {
        "-".into()
    } else {
        format!("{scaled:.*}{unit}", usize::from(scaled < 99.95 && power > 0))
    }
}

pub fn draw(frame: &mut Frame, screen: &Screen) {
    let kinds = [(Kind::Job, "JOB"), (Kind::Drive, "DRIVE"), (Kind::Memory, "MEMORY")];
    let rows = |kind| screen.tables.get(&kind).map_or(&[][..], Vec::as_slice);
    // Each table may take a quarter of the height, and the unfinished work has the rest.
    let max_height = frame.area().height.saturating_sub(5) / 4;
    let height = |kind| Constraint::Length((rows(kind).len() as u16).saturating_add(1).min(max_height));
    let [job, drive, memory] = kinds.map(|(kind, _)| height(kind));
    let [title, jobs, drives, memories, rest] = Layout::vertical([
        Constraint::Length(1 + u16::from(screen.cache.is_some())),
        job,
        drive,
        memory,
        Constraint::Fill(1),
    ])
    .spacing(1)
    .areas(frame.area());

    let mut heading = vec!["gpuferry top ".bold()];
    heading.extend(screen.daemons.iter().map(|(name, is_up)| {
        if *is_up { Span::raw(format!(" {name}")) } else { format!(" {name} (away)").red() }
    }));
    heading.push(Span::raw(format!("   {} unfinished", screen.unfinished_count)));
    heading.extend((screen.missed > 0).then(|| format!("   {} completions missed", screen.missed).yellow()));
    heading.push("   q quits".dim());
    let lines = [Line::from(heading)].into_iter().chain(screen.cache.as_ref().map(cache_line));
    frame.render_widget(Text::from_iter(lines), title);
    for ((kind, name), area) in kinds.into_iter().zip([jobs, drives, memories]) {
        draw_groups(frame, area, name, rows(kind));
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

fn draw_groups(frame: &mut Frame, area: Rect, title: &str, rows: &[Row]) {
    let columns = || COLUMNS.iter().enumerate().filter(|(_, column)| area.width >= column.2);
    let cells = |name: String, text: &dyn Fn(&Column) -> String| {
        let cell = |(index, column)| {
            if index < NUMBERS { Line::from(text(column)).right_aligned() } else { text(column).into() }
        };
        TableRow::new([Line::from(name)].into_iter().chain(columns().map(cell)))
    };
    let hidden = rows.len().saturating_sub(area.height.saturating_sub(1).into());
    let title = if hidden > 0 { format!("{title} (+{hidden})") } else { title.into() };
    let header = cells(title, &|column| column.0.into());
    let body = rows.iter().map(|row| {
        let style = match row.errors {
            0 if row.fallbacks.is_empty() => Style::new(),
            0 => Style::new().yellow(),
            _ => Style::new().red(),
        };
        cells(row.name.clone(), &|column| column.3(row)).style(style)
    });
    let name = Constraint::Length(if area.width < 100 { NARROW_NAME } else { (area.width / 6).min(42) });
    let widths = columns()
        .map(|(_, column)| if column.1 == 0 { Constraint::Fill(1) } else { Constraint::Length(column.1) });
    frame.render_widget(Table::new(body, [name].into_iter().chain(widths)).header(header.reversed()), area);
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
            ..Row::default()
        };
        let stuck = proto::Unfinished {
            path: b"/a/long/way/down/to/the/files/of/step\x1b[2J".into(),
            age_ns: 41e9 as u64,
            ..Default::default()
        };
        let failing =
            proto::CacheDirectory { used_bytes: 1 << 40, problem: "full".into(), ..Default::default() };
        let screen = Screen {
            tables: [(Kind::Drive, vec![row])].into(),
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
            terminal.draw(|frame| draw(frame, &screen)).unwrap();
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
