//! A bounded buffer for events, which drops the oldest.

use std::collections::VecDeque;

/// The latest items of a series. An item's index counts from the series' start, dropped ones
/// included.
#[derive(Clone, Debug)]
pub(crate) struct RingBuffer<T> {
    pub items: VecDeque<T>,
    pub dropped: u64,
    capacity: usize,
}

impl<T> Default for RingBuffer<T> {
    fn default() -> Self {
        Self::new(0)
    }
}

impl<T> RingBuffer<T> {
    pub fn new(capacity: usize) -> Self {
        Self { items: VecDeque::new(), dropped: 0, capacity }
    }

    /// The index that the next item gets.
    pub fn end(&self) -> u64 {
        self.dropped + self.items.len() as u64
    }

    pub fn push(&mut self, item: T) {
        if self.items.len() == self.capacity {
            self.dropped += 1;
            if self.items.pop_front().is_none() {
                return;
            }
        }
        self.items.push_back(item);
    }

    pub fn get_mut(&mut self, index: u64) -> Option<&mut T> {
        self.items.get_mut(index.checked_sub(self.dropped)? as usize)
    }

    /// A copy of the items from `index` on. Its `dropped` counts those of them that are lost.
    pub fn since(&self, index: u64) -> Self
    where
        T: Clone,
    {
        let skipped = index.saturating_sub(self.dropped) as usize;
        let items = self.items.iter().skip(skipped).cloned().collect();
        Self { items, dropped: self.dropped.saturating_sub(index), capacity: self.capacity }
    }
}
