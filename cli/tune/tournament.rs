//! Picks the fastest of many candidates from noisy samples, by eliminating the slow ones in stages. It does
//! no I/O: the caller measures the candidates that it names.
//!
//! Every round measures each remaining candidate once. A speed is compared only with others of the same
//! round, so a drive that slows down for a while favours no candidate.

/// Each stage's number of rounds, and how many candidates remain after it.
const STAGES: [(usize, usize); 4] = [(2, 24), (2, 12), (4, 6), (8, 6)];

/// However noisy the drive, a candidate that is further behind the fastest than this does not tie.
const MAX_TIE_MARGIN: f64 = 0.03;

/// Candidates are identified by their index, and must be ordered by cost, the cheapest first.
pub struct Tournament {
    /// The logarithm of each candidate's speed in each round.
    samples: Vec<Vec<f64>>,
    remaining: Vec<usize>,
    /// The eliminated candidates, the worst first.
    dropped: Vec<usize>,
    rounds: usize,
}

pub struct Ranking {
    /// All candidates, the fastest first. One that was eliminated later ranks higher.
    pub order: Vec<usize>,
    /// The candidates that are within the noise of the fastest. The first is the cheapest, and is chosen.
    pub tied: Vec<usize>,
    /// The standard deviation of a sample, as a share of its speed.
    pub noise: f64,
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).map_or(0.0, |upper| (upper + values[(values.len() - 1) / 2]) / 2.0)
}

impl Tournament {
    pub fn new(candidates: usize) -> Self {
        Self {
            samples: vec![Vec::new(); candidates],
            remaining: (0..candidates).collect(),
            dropped: Vec::new(),
            rounds: 0,
        }
    }

    /// How many samples the whole tournament takes.
    pub fn length(candidates: usize) -> usize {
        let entering = [candidates].into_iter().chain(STAGES.map(|(_, kept)| kept.min(candidates)));
        STAGES.iter().zip(entering).map(|((rounds, _), count)| rounds * count).sum()
    }

    /// The candidates to measure in the next round; none when the tournament is over.
    pub fn next_round(&self) -> Vec<usize> {
        let is_over = self.rounds == STAGES.iter().map(|stage| stage.0).sum::<usize>();
        if is_over { Vec::new() } else { self.remaining.clone() }
    }

    pub fn record(&mut self, candidate: usize, speed: f64) {
        self.samples[candidate].push(speed.ln());
    }

    pub fn end_round(&mut self) {
        self.rounds += 1;
        let mut ends = STAGES.iter().scan(0, |end, &(rounds, kept)| {
            *end += rounds;
            Some((*end, kept))
        });
        let Some((_, places)) = ends.find(|&(end, _)| end == self.rounds) else { return };
        // A third of the survivors are the cheapest that may still tie, and the rest are the fastest.
        let (ranked, tied, _) = self.compare(2.0 * MAX_TIE_MARGIN);
        let mut kept: Vec<usize> = tied.into_iter().take(places / 3).collect();
        let (cheap, room) = (kept.clone(), places - kept.len());
        kept.extend(ranked.iter().filter(|it| !cheap.contains(it)).take(room));
        self.dropped.extend(ranked.iter().rev().filter(|it| !kept.contains(it)));
        self.remaining.retain(|it| kept.contains(it));
    }

    pub fn ranking(&self) -> Ranking {
        let (mut order, tied, noise) = self.compare(MAX_TIE_MARGIN);
        order.extend(self.dropped.iter().rev());
        Ranking { order, tied, noise }
    }

    /// Returns the remaining candidates ordered by speed, those that tie ordered by cost, and the noise.
    fn compare(&self, max_margin: f64) -> (Vec<usize>, Vec<usize>, f64) {
        let (count, rounds) = (self.remaining.len() as f64, self.rounds as f64);
        let medians: Vec<f64> = (0..self.rounds)
            .map(|round| median(self.remaining.iter().map(|&it| self.samples[it][round])))
            .collect();
        let (mut scores, mut errors) = (Vec::new(), Vec::new());
        for &candidate in &self.remaining {
            let mut leads: Vec<f64> =
                self.samples[candidate].iter().zip(&medians).map(|(own, median)| own - median).collect();
            leads.sort_by(f64::total_cmp);
            // Take the mean of the middle half (the better of two), so that one stall does not ruin a score.
            let middle = &leads[leads.len().div_ceil(4)..leads.len() - leads.len() / 4];
            let score = middle.iter().sum::<f64>() / middle.len() as f64;
            errors.extend(leads.iter().map(|lead| (lead - score).abs()));
            scores.push((candidate, score));
        }
        // Estimate the standard deviation from the median absolute error, corrected for degrees of freedom.
        let freedom = ((count - 1.0) * (rounds - 1.0)).max(1.0);
        let noise = 1.4826 * median(errors) * (count * rounds / freedom).sqrt();
        let best = scores.iter().map(|it| it.1).fold(f64::MIN, f64::max);
        let margin = (2.0 * noise * (2.0 / rounds).sqrt()).min(max_margin);
        let tied = scores.iter().filter(|it| best - it.1 <= margin).map(|it| it.0).collect();
        scores.sort_by(|a, b| b.1.total_cmp(&a.1));
        (scores.into_iter().map(|it| it.0).collect(), tied, noise)
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::SmallRng};

    use super::*;

    /// Runs a tournament on a drive whose speed drifts between rounds, with `noise` in each sample and a stall in one of 20.
    fn pick(seed: u64, speeds: &[f64], noise: f64) -> usize {
        let (mut random, mut tournament, mut samples) =
            (SmallRng::seed_from_u64(seed), Tournament::new(speeds.len()), 0);
        while let round @ [_, ..] = &tournament.next_round()[..] {
            let drift = random.random_range(0.5..1.5);
            for &candidate in round {
                let stall = if noise > 0.0 && random.random_ratio(1, 20) { 0.5 } else { 1.0 };
                tournament.record(
                    candidate,
                    speeds[candidate] * drift * stall * (1.0 + noise * random.random_range(-1.7..1.7)),
                );
                samples += 1;
            }
            tournament.end_round();
        }
        let Ranking { mut order, tied, .. } = tournament.ranking();
        order.sort();
        assert_eq!((samples, order), (Tournament::length(speeds.len()), Vec::from_iter(0..speeds.len())));
        tied[0]
    }

    #[test]
    fn the_pick_is_near_the_best_despite_noise_and_drift() {
        let misses = (0..200).filter(|&seed| {
            let mut random = SmallRng::seed_from_u64(!seed);
            let speeds: Vec<f64> = (0..64).map(|_| random.random_range(0.5..1.0)).collect();
            speeds[pick(seed, &speeds, 0.06)] < 0.95 * speeds.iter().copied().fold(0.0, f64::max)
        });
        let misses = misses.count();
        assert!(misses <= 4, "{misses} of 200");
    }

    #[test]
    fn among_equals_a_cheap_one_wins_and_a_clear_lead_beats_cost() {
        let picks = (0..200).map(|seed| pick(seed, &[1.0; 64], 0.03) as f64);
        assert!(median(picks) <= 3.0);
        assert_eq!(pick(1, &[1.0, 1.0, 1.02], 0.0), 2);
        assert_eq!(pick(1, &[1.0], 0.05), 0);
    }
}
