//! What the keys do: choose a job, sort, and ask for a limit, a priority or a cancel. It does no I/O.

use gpuferry_client::proto::{CancelJob, steer_job_request::Action};
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::model::{Kind, Row, Screen};
use crate::steering::{describe, parse_limit, parse_priority};

/// An order's name, and the figure that it puts first. Ties are in the order of the rows' names.
type Order = (&'static str, fn(&Row) -> f64);

const ORDERS: [Order; 5] = [
    ("rate", |row| row.rates[0] + row.rates[1]),
    ("queue", |row| row.unfinished as f64),
    ("share", |row| row.time_split().map_or(0.0, |split| split[0])),
    ("latency", |row| row.latency.map_or(0.0, |latency| latency[1] as f64)),
    ("name", |_| 0.0),
];

/// A question about one job, which stays the same however the rows move meanwhile.
struct Prompt {
    key: char,
    id: String,
    job: String,
    answer: String,
}

pub enum Request {
    Quit,
    Steer { id: String, job: String, action: Action },
}

#[derive(Default)]
pub struct Keys {
    order: usize,
    /// The id of the chosen job. Without one, the first row is chosen.
    chosen: Option<String>,
    prompt: Option<Prompt>,
    /// The result of the last request, which is shown until the next key.
    pub message: Option<String>,
}

fn jobs(screen: &Screen) -> &[Row] {
    screen.tables.get(&Kind::Job).map_or(&[], Vec::as_slice)
}

impl Keys {
    pub fn sort(&self, screen: &mut Screen) {
        let figure = ORDERS[self.order].1;
        for rows in screen.tables.values_mut() {
            rows.sort_by(|a, b| figure(b).total_cmp(&figure(a)).then_with(|| a.name.cmp(&b.name)));
        }
    }

    /// The chosen row of the jobs' table.
    pub fn row(&self, screen: &Screen) -> usize {
        let is_chosen = |row: &Row| row.job.as_ref().is_some_and(|job| Some(&job.id) == self.chosen.as_ref());
        jobs(screen).iter().position(is_chosen).unwrap_or(0)
    }

    /// The screen's last line, and whether it waits for an answer.
    pub fn line(&self) -> (String, bool) {
        let help = || {
            format!(
                "up, down choose   l limit   p priority   c cancel   s sort ({})   q quit",
                ORDERS[self.order].0
            )
        };
        let Some(Prompt { key, job, answer, .. }) = &self.prompt else {
            return (self.message.clone().unwrap_or_else(help), false);
        };
        // The answer comes before the job, which a narrow terminal may cut.
        let question = match key {
            'l' => "Limit, such as 100M or none",
            'p' => "Priority: normal, bulk or none",
            _ => "Cancel its transfers? y or n",
        };
        (format!("{question}: {answer}_  job {job}"), true)
    }

    pub fn press(&mut self, key: KeyEvent, screen: &Screen) -> Option<Request> {
        self.message = None;
        if (key.code, key.modifiers) == (KeyCode::Char('c'), KeyModifiers::CONTROL) {
            return Some(Request::Quit);
        }
        if let Some(prompt) = self.prompt.take() {
            return self.answer(prompt, key.code);
        }
        let (row, job_at) = (self.row(screen), |row: usize| jobs(screen).get(row)?.job.as_ref());
        let mut choose = |row| self.chosen = job_at(row).map(|job| job.id.clone()).or(self.chosen.take());
        match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return Some(Request::Quit),
            KeyCode::Up | KeyCode::Char('k') => choose(row.saturating_sub(1)),
            KeyCode::Down | KeyCode::Char('j') => choose(row + 1),
            KeyCode::Char('s') => self.order = (self.order + 1) % ORDERS.len(),
            KeyCode::Char(key @ ('l' | 'p' | 'c')) => {
                choose(row);
                let ask = |job| Prompt { key, job: describe(job), id: job.id.clone(), answer: String::new() };
                self.prompt = job_at(row).map(ask);
                self.message =
                    self.prompt.is_none().then(|| "There is no job here that can be steered.".into());
            }
            _ => {}
        }
        None
    }

    fn answer(&mut self, mut prompt: Prompt, key: KeyCode) -> Option<Request> {
        let action = match (prompt.key, key) {
            ('c', KeyCode::Char('y' | 'Y')) => Ok(Action::Cancel(CancelJob {})),
            ('c', _) | (_, KeyCode::Esc) => return None,
            ('l', KeyCode::Enter) => parse_limit(&prompt.answer).map(Action::BytesPerSecond),
            (_, KeyCode::Enter) => parse_priority(&prompt.answer).map(|cap| Action::Priority(cap.into())),
            _ => {
                match key {
                    KeyCode::Backspace => _ = prompt.answer.pop(),
                    KeyCode::Char(letter) if letter == ' ' || letter.is_ascii_graphic() => {
                        prompt.answer.push(letter)
                    }
                    _ => {}
                }
                self.prompt = Some(prompt);
                return None;
            }
        };
        let action = action.map_err(|why| self.message = Some(format!("Nothing was changed: {why}"))).ok()?;
        Some(Request::Steer { id: prompt.id, job: prompt.job, action })
    }
}

#[test]
fn a_question_stays_with_its_job_when_the_rows_change_places() {
    let row = |id: &str, rate| {
        let job = gpuferry_client::proto::Job { id: id.into(), ..Default::default() };
        Row { name: id.into(), rates: [rate, 0.0], job: Some(job), ..Row::default() }
    };
    let screen = |rate| {
        let mut screen = Screen::default();
        screen.tables.insert(Kind::Job, vec![row("a", rate), row("b", 2.0)]);
        Keys::default().sort(&mut screen);
        screen
    };
    let mut keys = Keys::default();
    let mut typed = |text: &str, rate| {
        let code = |letter| if letter == '\n' { KeyCode::Enter } else { KeyCode::Char(letter) };
        match text.chars().filter_map(|letter| keys.press(code(letter).into(), &screen(rate))).last() {
            Some(Request::Steer { id, action, .. }) => Some((id, action)),
            _ => None,
        }
    };
    assert_eq!(
        [typed("l1", 1.0), typed("m\n", 3.0)],
        [None, Some(("b".into(), Action::BytesPerSecond(1 << 20)))]
    );
    assert_eq!([typed("cn", 3.0), typed("lfast\n", 3.0), typed("jjc\n", 3.0)], [None, None, None]);
    assert_eq!(typed("kcy", 3.0), Some(("a".into(), Action::Cancel(CancelJob {}))));
}
