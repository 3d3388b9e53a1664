//! Picks the best of many noisy contenders. It is pure: it is handed speeds, and says whom to measure.
//!
//! Every round measures each remaining contender once, and a speed counts only against its own
//! round's, so a drive that slows for a while favours nobody.

/// Each stage as its rounds, and how many remain after it.
const STAGES: [(usize, usize); 4] = [(2, 24), (2, 12), (4, 6), (8, 6)];

/// However noisy the drive, a contender this far behind the leader is no tie.
const WIDEST_TIE: f64 = 0.03;

/// Contenders go by their index, which is their order of cost: the cheapest first.
pub struct Race {
    /// The logarithm of each one's speed, by round.
    samples: Vec<Vec<f64>>,
    remaining: Vec<usize>,
    /// In the order that they left, the worst first.
    dropped: Vec<usize>,
    rounds: usize,
}

pub struct Standing {
    /// Everybody, the fastest first. Whoever stayed in longer is ahead.
    pub order: Vec<usize>,
    /// Those that the noise cannot tell from the fastest. The first is the cheapest, and the pick.
    pub tied: Vec<usize>,
    /// The standard deviation of a sample, as a share of its speed.
    pub noise: f64,
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).map_or(0.0, |upper| (upper + values[(values.len() - 1) / 2]) / 2.0)
}

impl Race {
    pub fn new(contenders: usize) -> Self {
        Self {
            samples: vec![Vec::new(); contenders],
            remaining: (0..contenders).collect(),
            dropped: Vec::new(),
            rounds: 0,
        }
    }

    /// How many samples the whole race takes.
    pub fn length(contenders: usize) -> usize {
        let entering = [contenders].into_iter().chain(STAGES.map(|(_, kept)| kept.min(contenders)));
        STAGES.iter().zip(entering).map(|((rounds, _), count)| rounds * count).sum()
    }

    /// Whom the next round measures; nobody when the race is over.
    pub fn next_round(&self) -> Vec<usize> {
        let is_over = self.rounds == STAGES.iter().map(|stage| stage.0).sum::<usize>();
        if is_over { Vec::new() } else { self.remaining.clone() }
    }

    pub fn record(&mut self, contender: usize, speed: f64) {
        self.samples[contender].push(speed.ln());
    }

    pub fn end_round(&mut self) {
        self.rounds += 1;
        let mut ends = STAGES.iter().scan(0, |end, &(rounds, kept)| {
            *end += rounds;
            Some((*end, kept))
        });
        let Some((_, places)) = ends.find(|&(end, _)| end == self.rounds) else { return };
        // A third of the places go to the cheapest that may yet tie, and the rest to the fastest.
        let (ranked, tied, _) = self.compare(2.0 * WIDEST_TIE);
        let mut kept: Vec<usize> = tied.into_iter().take(places / 3).collect();
        let (cheap, room) = (kept.clone(), places - kept.len());
        kept.extend(ranked.iter().filter(|it| !cheap.contains(it)).take(room));
        self.dropped.extend(ranked.iter().rev().filter(|it| !kept.contains(it)));
        self.remaining.retain(|it| kept.contains(it));
    }

    pub fn standing(&self) -> Standing {
        let (mut order, tied, noise) = self.compare(WIDEST_TIE);
        order.extend(self.dropped.iter().rev());
        Standing { order, tied, noise }
    }

    /// The remaining by speed, those that tie by cost, and the noise.
    fn compare(&self, widest: f64) -> (Vec<usize>, Vec<usize>, f64) {
        let (count, rounds) = (self.remaining.len() as f64, self.rounds as f64);
        let usual: Vec<f64> = (0..self.rounds)
            .map(|round| median(self.remaining.iter().map(|&it| self.samples[it][round])))
            .collect();
        let (mut scores, mut errors) = (Vec::new(), Vec::new());
        for &contender in &self.remaining {
            let mut leads: Vec<f64> =
                self.samples[contender].iter().zip(&usual).map(|(own, usual)| own - usual).collect();
            leads.sort_by(f64::total_cmp);
            // The mean of the middle half, or the better of two: a stall spoils a sample, and not the score.
            let middle = &leads[leads.len().div_ceil(4)..leads.len() - leads.len() / 4];
            let score = middle.iter().sum::<f64>() / middle.len() as f64;
            errors.extend(leads.iter().map(|lead| (lead - score).abs()));
            scores.push((contender, score));
        }
        // From the median error, allowing for the means that were taken out.
        let freedom = ((count - 1.0) * (rounds - 1.0)).max(1.0);
        let noise = 1.4826 * median(errors) * (count * rounds / freedom).sqrt();
        let best = scores.iter().map(|it| it.1).fold(f64::MIN, f64::max);
        let margin = (2.0 * noise * (2.0 / rounds).sqrt()).min(widest);
        let tied = scores.iter().filter(|it| best - it.1 <= margin).map(|it| it.0).collect();
        scores.sort_by(|a, b| b.1.total_cmp(&a.1));
        (scores.into_iter().map(|it| it.0).collect(), tied, noise)
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::SmallRng};

    use super::*;

    /// Races on a drive whose speed drifts between rounds, with `noise` in each sample and a stall in one of 20.
    fn pick(seed: u64, speeds: &[f64], noise: f64) -> usize {
        let (mut random, mut race, mut samples) = (SmallRng::seed_from_u64(seed), Race::new(speeds.len()), 0);
        while let round @ [_, ..] = &race.next_round()[..] {
            let drift = random.random_range(0.5..1.5);
            for &contender in round {
                let stall = if noise > 0.0 && random.random_ratio(1, 20) { 0.5 } else { 1.0 };
                race.record(
                    contender,
                    speeds[contender] * drift * stall * (1.0 + noise * random.random_range(-1.7..1.7)),
                );
                samples += 1;
            }
            race.end_round();
        }
        let Standing { mut order, tied, .. } = race.standing();
        order.sort();
        assert_eq!((samples, order), (Race::length(speeds.len()), Vec::from_iter(0..speeds.len())));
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
