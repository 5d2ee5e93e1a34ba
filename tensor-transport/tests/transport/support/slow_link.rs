//! Two nodes whose TCP connection carries about 4 MB a second each way.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use tensor_transport::{Link, Node};

use super::{PATIENCE, builder};

pub fn slow_pair(timeout: Duration) -> (Node, Node) {
    let [a, b] = [(); 2].map(|()| builder(Link::Tcp).timeout(timeout).build().unwrap());
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let connecting = a.connect(relay.local_addr().unwrap()).timeout(PATIENCE);
    let ends = [
        relay.accept().unwrap().0,
        TcpStream::connect(b.peer().address().unwrap()).unwrap(),
    ];
    for side in 0..2 {
        rustix::net::sockopt::set_socket_recv_buffer_size(&ends[side], 64 << 10).unwrap();
        let [mut from, mut to] = [side, 1 - side].map(|it| ends[it].try_clone().unwrap());
        to.set_nodelay(true).unwrap();
        thread::spawn(move || {
            let mut bytes = [0; 32 << 10];
            while let Ok(len @ 1..) = from.read(&mut bytes)
                && to.write_all(&bytes[..len]).is_ok()
            {
                thread::sleep(Duration::from_nanos(250 * len as u64));
            }
            let _ = to.shutdown(Shutdown::Both);
        });
    }
    connecting.wait().unwrap();
    b.accept().wait().unwrap();
    (a, b)
}
