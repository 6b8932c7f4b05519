//! Distinct-count sketches in the HLL format of Apache DataSketches.
//!
//! The library does the hashing, parsing and estimation. The union is implemented here, because the
//! bytes of the library's union depend on the order of its inputs, and a table's must not. Equal
//! content always has the same bytes: sorted coupons while there are few enough for the format, and
//! then one byte for each register.

use std::fmt::Display;
use std::hash::Hash;

use datasketches::hash::value::{canonical_float, raw_bytes};
use datasketches::hll::{HllSketch, HllType, HllUnion};

use crate::Value;

/// 4,096 registers, for a standard error of 1.6%.
const DEFAULT_LG_K: u8 = 12;
/// A coupon has the register's number in this many low bits, and the register's value above them.
const SLOT_BITS: u32 = 26;
const REGISTER_MAX: u8 = 63;
const REGISTERS_AT: usize = 40;
const LIST_COUPONS_MAX: usize = 7;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sketch {
    lg_k: u8,
    content: Content,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Content {
    Coupons(Vec<u32>),
    Registers(Vec<u8>),
}

impl Default for Sketch {
    fn default() -> Self {
        Self { lg_k: DEFAULT_LG_K, content: Content::Coupons(Vec::new()) }
    }
}

impl Sketch {
    /// Returns the sketch of one value, hashed as the Java and C++ libraries hash a long, a double
    /// or bytes. Like them, it ignores empty text.
    pub fn of(value: &Value) -> Self {
        fn of_hashed(value: impl Hash) -> Sketch {
            let mut sketch = HllSketch::new(DEFAULT_LG_K, HllType::Hll8).expect("it is in range");
            sketch.update(value);
            Sketch::of_library(&sketch)
        }
        match value {
            Value::Boolean(value) => of_hashed(i64::from(*value)),
            Value::Integer(value) => of_hashed(*value),
            Value::Float(value) => of_hashed(canonical_float::from_f64(*value)),
            Value::Decimal(value) => of_hashed(raw_bytes::from_slice(&value.to_le_bytes())),
            Value::Text(text) if !text.is_empty() => of_hashed(raw_bytes::from_str(text)),
            Value::Bytes(bytes) if !bytes.is_empty() => of_hashed(raw_bytes::from_slice(bytes)),
            _ => Self::default(),
        }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let refuse = |cause: &dyn Display| format!("it is not a DataSketches HLL sketch: {cause}");
        // The library adds a 4-bit value to this minimum register of an HLL_4 sketch, and does not
        // check the sum.
        if matches!(bytes, [10, _, _, _, _, _, least, ..] if *least > REGISTER_MAX - 15) {
            return Err(refuse(&"its registers are too large"));
        }
        let sketch = HllSketch::deserialize(bytes).map_err(|error| refuse(&error))?;
        Ok(Self::of_library(&sketch))
    }

    fn of_library(sketch: &HllSketch) -> Self {
        let (lg_k, bytes) = (sketch.lg_config_k(), sketch.serialize());
        let start = 4 * usize::from(bytes[0]);
        if start < REGISTERS_AT {
            let coupons = bytes[start..].as_chunks().0.iter().map(|word| u32::from_le_bytes(*word));
            let mut coupons: Vec<_> = coupons.filter(|coupon| coupon >> SLOT_BITS > 0).collect();
            coupons.sort_unstable();
            coupons.dedup();
            let mut sketch = Self { lg_k, content: Content::Coupons(coupons) };
            sketch.settle();
            return sketch;
        }
        let mut registers = bytes;
        if sketch.target_type() != HllType::Hll8 {
            let mut union = HllUnion::new(lg_k).expect("the sketch has that size");
            union.update(sketch);
            registers = union.serialize(HllType::Hll8);
        }
        match registers.get(REGISTERS_AT..).filter(|all| all.iter().any(|&value| value > 0)) {
            Some(registers) => Self { lg_k, content: Content::Registers(registers.to_vec()) },
            None => Self { lg_k, ..Self::default() },
        }
    }

    fn is_empty(&self) -> bool {
        matches!(&self.content, Content::Coupons(coupons) if coupons.is_empty())
    }

    /// Merges `other` into this sketch, at the lower of their two precisions.
    pub fn add(&mut self, other: &Self) {
        match (self.is_empty(), other.is_empty()) {
            (true, false) => return other.clone_into(self),
            (false, true) => return,
            _ => self.lg_k = self.lg_k.min(other.lg_k),
        }
        match (&mut self.content, &other.content) {
            (Content::Coupons(coupons), Content::Coupons(more)) => {
                coupons.extend(more);
                coupons.sort();
                coupons.dedup();
                self.settle();
            }
            _ => {
                let mut registers = self.take_registers();
                other.content.raise(&mut registers);
                self.content = Content::Registers(registers);
            }
        }
    }

    fn settle(&mut self) {
        let coupons_max = if self.lg_k < 8 { LIST_COUPONS_MAX } else { 3 << (self.lg_k - 5) };
        if matches!(&self.content, Content::Coupons(coupons) if coupons.len() > coupons_max) {
            self.content = Content::Registers(self.take_registers());
        }
    }

    fn take_registers(&mut self) -> Vec<u8> {
        match &mut self.content {
            Content::Registers(own) if own.len() == 1 << self.lg_k => std::mem::take(own),
            content => {
                let mut registers = vec![0; 1 << self.lg_k];
                content.raise(&mut registers);
                registers
            }
        }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        const EMPTY: u8 = 4;
        const COMPACT: u8 = 8;
        const OUT_OF_ORDER: u8 = 16;
        // The header has the number of preamble words, the format version and the family. Its last
        // byte has the mode and the type HLL_8.
        let header = |words, lg_table, flags, count, mode: u8| {
            vec![words, 1, 7, self.lg_k, lg_table, COMPACT | flags, count, 8 | mode]
        };
        match &self.content {
            Content::Coupons(coupons) => {
                let count = coupons.len();
                let mut bytes = header(2, 3, if count == 0 { EMPTY } else { 0 }, count as u8, 0);
                if count > LIST_COUPONS_MAX {
                    let lg_table = (count * 4).div_ceil(3).next_power_of_two().ilog2().max(5);
                    bytes = header(3, lg_table as u8, 0, 0, 1);
                    bytes.extend((count as u32).to_le_bytes());
                }
                bytes.extend(coupons.iter().flat_map(|coupon| coupon.to_le_bytes()));
                bytes
            }
            Content::Registers(registers) => {
                let mut counts = [0_u32; 64];
                registers.iter().for_each(|&value| counts[usize::from(value % 64)] += 1);
                let weight = |value: usize| f64::from(counts[value]) / (1_u64 << value) as f64;
                let sums: [f64; 3] = [0.0, (0..32).map(weight).sum(), (32..64).map(weight).sum()];
                let mut bytes = header(10, 0, OUT_OF_ORDER, 0, 2);
                bytes.extend(sums.iter().flat_map(|sum| sum.to_le_bytes()));
                bytes.extend(u64::from(counts[0]).to_le_bytes());
                bytes.extend_from_slice(registers);
                bytes
            }
        }
    }

    /// Estimates the number of distinct values that the sketch has seen.
    pub fn count(&self) -> i64 {
        let sketch = HllSketch::deserialize(&self.to_bytes()).expect("it is in the format");
        sketch.estimate().round() as i64
    }

    pub fn memory_bytes(&self) -> usize {
        match &self.content {
            Content::Coupons(coupons) => 4 * coupons.capacity(),
            Content::Registers(registers) => registers.capacity(),
        }
    }
}

impl Content {
    /// Raises each of `registers` to at least this sketch's value for it. There may be fewer
    /// `registers` than this sketch has.
    fn raise(&self, registers: &mut [u8]) {
        match self {
            Self::Coupons(coupons) => {
                for coupon in coupons {
                    let register = &mut registers[*coupon as usize % registers.len()];
                    *register = ((coupon >> SLOT_BITS) as u8).max(*register);
                }
            }
            Self::Registers(own) => {
                for own in own.chunks(registers.len()) {
                    registers.iter_mut().zip(own).for_each(|(most, own)| *most = (*own).max(*most));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_union_has_the_same_bytes_in_any_order_and_the_librarys_estimate() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let lg_k = random.choice([4, 7, 8, 12]).unwrap();
            let (mut all, mut sketches) =
                (HllSketch::new(lg_k, HllType::Hll8).unwrap(), Vec::new());
            for nth in 0..4 {
                let ty = random.choice([HllType::Hll4, HllType::Hll6, HllType::Hll8]).unwrap();
                let mut sketch = HllSketch::new(lg_k + nth % 3, ty).unwrap();
                let count = random.choice([0, 1, 3, 20, 150, 2000]).unwrap();
                for _ in 0..count + usize::from(nth == 0) {
                    let value = random.i64(0..5000);
                    sketch.update(value);
                    all.update(value);
                }
                sketches.push(sketch.serialize());
            }
            let union = |sketches: &[Vec<u8>]| {
                let add = |union: Vec<u8>, next: &Vec<u8>| {
                    let mut union = Sketch::parse(&union).unwrap();
                    union.add(&Sketch::parse(next).unwrap());
                    union.to_bytes()
                };
                sketches.iter().fold(Sketch::default().to_bytes(), add)
            };
            let first = union(&sketches);
            random.shuffle(&mut sketches);
            assert_eq!(union(&sketches), first, "seed {seed}");
            let count = Sketch::parse(&first).unwrap().count();
            assert_eq!(count, all.composite_estimate().round() as i64, "seed {seed}");
        }
    }

    #[test]
    fn registers_that_would_overflow_are_refused() {
        for least in [60, 250] {
            let bytes = [&[10, 1, 7, 4, 0, 8, least, 2][..], &[0; 32], &[0xee; 8]].concat();
            assert!(Sketch::parse(&bytes).unwrap_err().contains("too large"));
        }
    }

    #[test]
    fn a_damaged_sketch_is_refused_or_can_be_merged() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let ty = random.choice([HllType::Hll4, HllType::Hll6, HllType::Hll8]).unwrap();
            let mut sketch = HllSketch::new(random.u8(4..10), ty).unwrap();
            (0..random.choice([2, 12, 100]).unwrap()).for_each(|value: i64| sketch.update(value));
            let mut bytes = sketch.serialize();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..bytes.len().min(50));
                bytes[at] ^= 1 << random.u8(..8);
            }
            if let Ok(mut sketch) = Sketch::parse(&bytes) {
                sketch.add(&Sketch::of(&Value::Integer(1)));
                assert!(sketch.count() >= 1);
                assert_eq!(Sketch::parse(&sketch.to_bytes()), Ok(sketch));
            }
        }
    }
}
