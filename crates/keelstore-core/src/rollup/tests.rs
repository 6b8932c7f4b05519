use std::collections::BTreeMap;

use futures::executor::block_on;

use super::*;
use crate::{Digest, KeyRange, Reader};

type Model = BTreeMap<Vec<u8>, BTreeMap<u64, i128>>;

fn key(random: &mut fastrand::Rng, longest: usize) -> Vec<u8> {
    (0..random.usize(..=longest)).map(|_| random.choice([0, 1, 200, 255]).unwrap()).collect()
}

#[test]
fn runs_read_as_the_sum_of_what_was_added_from_any_key_on() {
    for seed in 0..40 {
        let (mut random, mut model, mut runs) =
            (fastrand::Rng::with_seed(seed), Model::new(), Vec::new());
        let (longest, slots) =
            (random.choice([1, 6, 30]).unwrap(), random.choice([1, 3, 40]).unwrap());
        for _ in 0..random.usize(..5) {
            let mut tally = Tally::default();
            for _ in 0..random.choice([0, 3, 6000]).unwrap() {
                let (family, own) = (random.u8(..3), key(&mut random, longest));
                let (slot, amount) =
                    (random.u64(..slots) << 40, random.choice([-1, 1, 1 << 90, -1 << 90]).unwrap());
                let entry = tally.family(family).entry(&own);
                tally.family(family).add(entry, slot, amount);
                *model
                    .entry([&[family], &own[..]].concat())
                    .or_default()
                    .entry(slot)
                    .or_default() += amount;
            }
            runs.push(tally.into_run());
        }
        model.values_mut().for_each(|amounts| amounts.retain(|_, amount| *amount != 0));
        model.retain(|_, amounts| !amounts.is_empty());

        let digest = |runs: &[_]| block_on(Merge::new(runs, Reader::BACKGROUND).digest()).unwrap();
        let (mut merge, mut pages, mut pieces) =
            (Merge::new(&runs, Reader::BACKGROUND), Pages::default(), Vec::new());
        while {
            let has_more = block_on(merge.copy_to(&mut pages, 50_000)).unwrap();
            pieces
                .extend(pages.take().map(|(summary, blocks)| RunPiece::InMemory(summary, blocks)));
            has_more
        } {}
        let merged = vec![Run::new(pieces, 0)];
        assert_eq!(digest(&merged), runs.chunks(1).map(digest).sum::<Digest>(), "seed {seed}");

        for runs in [runs, merged] {
            let mut starts = Vec::from_iter((0..12).map(|_| vec![random.u8(..3), 0, 0]));
            starts
                .iter_mut()
                .for_each(|start| start[1..].fill_with(|| random.choice([0, 1, 7, 255]).unwrap()));
            starts.sort();
            starts.dedup();
            let mut merge = Merge::new(&runs, Reader::BACKGROUND);
            for low in starts {
                let (range, mut found) = (KeyRange { high: low.clone(), low }, Vec::new());
                block_on(merge.seek(&range.low)).unwrap();
                while let Some((key, amounts)) = block_on(merge.next(&range)).unwrap() {
                    found.push((key.to_vec(), BTreeMap::from_iter(amounts.iter().copied())));
                }
                let wanted =
                    model.range(range.low.clone()..).take_while(|(key, _)| !range.is_below(key));
                assert_eq!(
                    found,
                    Vec::from_iter(wanted.map(|(a, b)| (a.clone(), b.clone()))),
                    "seed {seed}"
                );
            }
        }
    }
}
