//! Holds replies until the test releases them.

use std::sync::{Condvar, Mutex};

/// A generation holds the requests that arrive between two releases.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Generation(u64);

#[derive(Default)]
pub struct Pauses {
    state: Mutex<PauseState>,
    released: Condvar,
}

#[derive(Default)]
struct PauseState {
    generation: Generation,
    waiting: usize,
}

impl Pauses {
    pub fn generation(&self) -> Generation {
        self.state.lock().unwrap().generation
    }

    pub fn waiting(&self) -> usize {
        self.state.lock().unwrap().waiting
    }

    /// Returns at once if the generation has already been released.
    pub fn wait(&self, generation: Generation) {
        let mut state = self.state.lock().unwrap();
        if state.generation == generation {
            state.waiting += 1;
            drop(self.released.wait_while(state, |state| state.generation == generation).unwrap());
        }
    }

    pub fn release(&self) {
        let mut state = self.state.lock().unwrap();
        *state = PauseState { generation: Generation(state.generation.0 + 1), waiting: 0 };
        self.released.notify_all();
    }
}
