//! Futures that a simulated rank polls whenever it waits.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Waker};

use parking_lot::Mutex;
use tensor_transport::Result;
use tensor_transport::communicator::Watchdog;

use super::Communicator;

type Body = Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>;

fn poll(body: &Body) {
    let context = &mut Context::from_waker(Waker::noop());
    (body.lock()).take_if(|future| future.as_mut().poll(context).is_ready());
}

/// Those of one rank.
#[derive(Default)]
pub(super) struct Tasks(Mutex<Vec<Weak<Body>>>);

impl Tasks {
    pub fn poll(&self) {
        let tasks = Vec::from_iter(self.0.lock().iter().filter_map(Weak::upgrade));
        tasks.iter().for_each(|body| poll(body));
    }
}

pub(crate) struct Task {
    body: Arc<Body>,
    communicator: Arc<Communicator>,
}

impl Task {
    pub fn new(
        communicator: Arc<Communicator>,
        future: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        let body = Arc::new(Body::new(Some(Box::pin(future))));
        let tasks = &communicator.network.tasks[communicator.own];
        tasks.0.lock().push(Arc::downgrade(&body));
        Self { body, communicator }
    }

    pub fn resume(&self) {
        poll(&self.body);
    }

    pub fn hurry(&self) {}

    pub fn wait_for(&self, _time: std::time::Duration, mut is_done: impl FnMut() -> bool) -> bool {
        self.resume();
        is_done()
    }

    pub fn linger(&self, is_done: impl FnMut() -> bool) -> Result<()> {
        self.wait(None, is_done)
    }

    pub fn wait(
        &self,
        _watchdog: Option<Watchdog>,
        mut is_done: impl FnMut() -> bool,
    ) -> Result<()> {
        let timeout = || self.communicator.timeout().map(Err);
        (self.communicator).wait(|| is_done().then_some(Ok(())).or_else(timeout))
    }
}
