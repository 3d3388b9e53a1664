//! The result of a sweep, and its text and JSON forms.

use gpuferry_client::{
    Route,
    proto::{CopyCosts, SaveProfileResponse},
};
use gpuferry_os::{size, text::printable};
use serde::Serialize;
use serde_json::{Value, json, ser::PrettyFormatter};

use super::tournament::median;
use crate::bench::{Measured, Settings};
use crate::print::GIB;

const ROWS_SHOWN: usize = 12;

/// One point's samples, for reads and for writes.
pub type Samples = [Vec<Measured>; 2];

/// A summary of samples, in bytes per second.
#[derive(Clone, Copy, Serialize)]
pub struct Speed {
    pub median: f64,
    least: f64,
    most: f64,
    samples: usize,
}

impl Speed {
    pub fn of(samples: Vec<f64>) -> Option<Self> {
        let (least, most) =
            (samples.iter().copied().reduce(f64::min)?, samples.iter().copied().reduce(f64::max)?);
        Some(Self { least, most, samples: samples.len(), median: median(samples) })
    }
}

pub struct Row {
    pub settings: Settings,
    pub extra: Vec<String>,
    /// For reads and for writes.
    pub speeds: [Option<Speed>; 2],
    pub is_tied: bool,
}

impl Row {
    pub fn sum(&self) -> f64 {
        self.speeds.iter().flatten().map(|speed| speed.median).sum()
    }

    /// The read and write speed of one directory, of the `count` that were measured together.
    pub fn per_folder(&self, count: usize) -> [u64; 2] {
        self.speeds.map(|speed| speed.map_or(0, |it| it.median as u64 / count as u64))
    }

    fn speed_cells(&self) -> String {
        let cell = |it: Speed| format!("{:.2} ({:.2}-{:.2})", it.median / GIB, it.least / GIB, it.most / GIB);
        let [read, write] = self.speeds.map(|speed| speed.map_or("-".into(), cell));
        let samples = self.speeds.iter().flatten().map(|it| it.samples).max().unwrap_or(0);
        format!("{read:<19} {write:<19} {samples:>4}")
    }

    fn as_json(&self) -> Value {
        let [read, write] = self.speeds;
        json!({
            "settings": self.settings, "other_settings": self.extra, "tied": self.is_tied,
            "read_bytes_per_second": read, "write_bytes_per_second": write,
        })
    }
}

#[derive(Default)]
pub struct Outcome {
    /// The fastest first; never empty.
    pub rows: Vec<Row>,
    pub pick: usize,
    pub noise: Option<f64>,
    /// The chosen settings on each GPU route, the faster first.
    pub routes: Vec<(Route, Row)>,
    /// Set under `--gpu`. Its speeds are per directory.
    pub copy_costs: Option<CopyCosts>,
    pub warnings: Vec<String>,
}

impl Outcome {
    pub fn warn(&mut self, warning: String) {
        tracing::warn!("{warning}");
        self.warnings.push(warning);
    }

    pub fn best(&self) -> &Row {
        &self.rows[self.pick]
    }

    pub fn faster_route(&self) -> Option<Route> {
        self.routes.first().map(|(route, _)| *route)
    }

    /// The chosen settings as the `aio` section of DeepSpeed's ds_config.
    fn aio(&self) -> Value {
        let settings = self.best().settings;
        let mut aio = json!({
            "single_submit": settings.single_submit,
            "overlap_events": !settings.sequential_requests,
            "intra_op_parallelism": settings.io_parallel,
            "queue_depth": settings.queue_depth,
            "block_size": settings.block_size,
        });
        if let Some(route) = self.faster_route() {
            aio["use_gds"] = (route == Route::Gds).into();
        }
        aio
    }

    pub fn as_text(&self, whole: bool) -> String {
        let speeds = format!("{:<19} {:<19} {:>4}", "read GB/s (range)", "write GB/s (range)", "runs");
        let mut lines = vec![format!("rank  block depth par submit requests   {speeds}")];
        let shown = if whole { self.rows.len() } else { ROWS_SHOWN.min(self.rows.len()) };
        for (index, row) in self.rows[..shown].iter().enumerate() {
            let Settings { block_size, queue_depth, io_parallel, single_submit, sequential_requests } =
                row.settings;
            let mark = match row.is_tied {
                _ if index == self.pick => '*',
                true => '=',
                false => ' ',
            };
            let line = format!(
                "{:>3}{mark} {:>6} {queue_depth:>5} {io_parallel:>3} {:<6} {:<10} {} {}",
                index + 1,
                size::format(block_size.into()),
                if single_submit { "single" } else { "block" },
                if sequential_requests { "sequential" } else { "overlap" },
                row.speed_cells(),
                printable(&row.extra.join(" ")),
            );
            lines.push(line.trim_end().into());
        }
        if shown < self.rows.len() {
            lines.push(format!("     and {} more, which --verbose shows", self.rows.len() - shown));
        }
        if let Some(percent) = self.noise.map(|noise| noise * 100.0) {
            lines.push(format!(
                "* the cheapest of those (=) that tie with the fastest; one run's noise is {percent:.1}%"
            ));
        }
        if !self.routes.is_empty() {
            lines.push(format!("route   {speeds}"));
            lines.extend(self.routes.iter().map(|(route, row)| format!("{route:<7} {}", row.speed_cells())));
        }
        if let Some(costs) = &self.copy_costs {
            lines.push("copy costs, by which auto chooses who copies:".into());
            lines.extend(crate::copy_costs::as_text(costs).iter().map(|line| format!("  {line}")));
        }

        // The last two items match ds_nvme_tune's output. A direction that was left out shows as 0.
        let best = self.routes.first().map_or(self.best(), |(_, row)| row);
        let [read, write] = best.speeds.map(|speed| speed.map_or(0.0, |it| it.median / GIB));
        lines.push(format!("Best performance (GB/sec): read = {read:5.2}, write = {write:5.2}"));
        let mut block =
            serde_json::Serializer::with_formatter(Vec::new(), PrettyFormatter::with_indent(b"   "));
        json!({"aio": self.aio()}).serialize(&mut block).expect("JSON serializes to memory");
        lines.push(String::from_utf8_lossy(&block.into_inner()).into());
        lines.join("\n")
    }

    pub fn as_json(&self, saved: &[SaveProfileResponse]) -> Value {
        let routes = self.routes.iter().map(|(route, row)| (route.name().to_owned(), row.as_json()));
        let saved =
            saved.iter().map(|it| json!({"drive": it.drive, "path": String::from_utf8_lossy(&it.path)}));
        json!({
            "aio": self.aio(),
            "best": self.best().as_json(),
            "noise": self.noise,
            "ranking": Vec::from_iter(self.rows.iter().map(Row::as_json)),
            "routes": serde_json::Map::from_iter(routes),
            "copy_costs": self.copy_costs.as_ref().map(crate::copy_costs::as_json),
            "applied": Vec::from_iter(saved),
            "warnings": self.warnings,
        })
    }
}
