//! More than half of a group's ranks, lost ones included.

use tensor_transport::communicator::Communicator;

pub(super) fn is_majority(count: usize, communicator: &Communicator) -> bool {
    2 * count > communicator.size()
}
