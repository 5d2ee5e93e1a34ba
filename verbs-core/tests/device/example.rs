//! The example, which checks what comes back.

#[allow(dead_code, reason = "its `main` reads the command line")]
#[path = "../../examples/ping_pong.rs"]
mod ping_pong;

on_both_devices!(the_ping_comes_back);

fn the_ping_comes_back() {
    let nic = crate::support::Nic::open();
    ping_pong::run(Some(nic.context.device().name().into())).unwrap();
}
