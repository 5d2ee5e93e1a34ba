//! Futures that a simulated rank polls whenever it waits.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Waker};

use parking_lot::Mutex;
use tensor_transport::Result;
use tensor_transport::channel::Watchdog;

use super::Channel;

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
    channel: Arc<Channel>,
}

impl Task {
    pub fn new(channel: Arc<Channel>, future: impl Future<Output = ()> + Send + 'static) -> Self {
        let body = Arc::new(Body::new(Some(Box::pin(future))));
        let tasks = &channel.network.tasks[channel.own];
        tasks.0.lock().push(Arc::downgrade(&body));
        Self { body, channel }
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
        let timeout = || self.channel.timeout().map(Err);
        (self.channel).wait(|| is_done().then_some(Ok(())).or_else(timeout))
    }
}
