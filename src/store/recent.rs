//! A map that keeps its most recently used values, up to a total weight.

use std::hash::Hash;

use lru::LruCache;
use parking_lot::Mutex;

pub struct Recent<K, V> {
    state: Mutex<State<K, V>>,
}

struct State<K, V> {
    values: LruCache<K, (V, usize)>,
    weight: usize,
    capacity: usize,
}

impl<K: Hash + Eq, V: Clone> Recent<K, V> {
    pub fn new(capacity: usize) -> Self {
        let state = State {
            values: LruCache::unbounded(),
            weight: 0,
            capacity,
        };
        Self {
            state: Mutex::new(state),
        }
    }

    /// Takes effect with the next insertion.
    pub fn set_capacity(&self, capacity: usize) {
        self.state.lock().capacity = capacity;
    }

    pub fn get(&self, key: &K) -> Option<V> {
        let mut state = self.state.lock();
        state.values.get(key).map(|(value, _)| value.clone())
    }

    pub fn insert(&self, key: K, value: V, weight: usize) {
        let mut state = self.state.lock();
        state.weight += weight;
        if let Some((_, replaced)) = state.values.put(key, (value, weight)) {
            state.weight -= replaced;
        }
        while state.weight > state.capacity
            && let Some((_, (_, evicted))) = state.values.pop_lru()
        {
            state.weight -= evicted;
        }
    }

    pub fn retain(&self, keep: impl Fn(&V) -> bool)
    where
        K: Clone,
    {
        let state = &mut *self.state.lock();
        let doomed = state.values.iter().filter(|(_, (value, _))| !keep(value));
        for key in doomed.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            state.weight -= state.values.pop(&key).map_or(0, |(_, weight)| weight);
        }
    }

    pub fn remove(&self, key: &K) {
        let mut state = self.state.lock();
        if let Some((_, weight)) = state.values.pop(key) {
            state.weight -= weight;
        }
    }
}
