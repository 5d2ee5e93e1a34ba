//! Compares the checked-in bindings with those of `rdma-sys`, which are made from the build
//! machine's headers. The linked function table is sound only if the two agree.

use std::mem::offset_of;

use super::generated as ours;

/// One test per struct: its size, its alignment, and the offset of each field listed. A field that
/// `rdma-sys` names differently is written `ours = theirs`.
macro_rules! same_layout {
    ($($name:ident { $($field:ident $(= $theirs:ident)?),* })*) => {$(
        #[test]
        fn $name() {
            assert_eq!(size_of::<ours::$name>(), size_of::<rdma_sys::$name>(), "size");
            assert_eq!(align_of::<ours::$name>(), align_of::<rdma_sys::$name>(), "alignment");
            $(assert_eq!(
                offset_of!(ours::$name, $field),
                same_layout!(@offset $name $($theirs)? $field),
                stringify!($field)
            );)*
        }
    )*};
    (@offset $name:ident $field:ident $($_ours:ident)?) => { offset_of!(rdma_sys::$name, $field) };
}

same_layout! {
    ibv_device { transport_type, name, dev_name, ibdev_path }
    ibv_context { device, ops, async_fd, mutex, abi_compat }
    ibv_context_ops { poll_cq, req_notify_cq, post_send, post_recv }
    ibv_device_attr {
        fw_ver, max_mr_size, vendor_id, vendor_part_id, max_qp, max_qp_wr, max_sge, max_sge_rd,
        max_cqe, max_mr, max_qp_rd_atom, max_qp_init_rd_atom, phys_port_cnt
    }
    ibv_gid {}
    ibv_gid_entry { gid, gid_type, ndev_ifindex }
    ibv_async_event { element, event_type }
    ibv_pd { context, handle }
    ibv_mr { addr, length, lkey, rkey }
    ibv_comp_channel { fd }
    ibv_cq { handle, cqe }
    ibv_wc {
        wr_id, status, opcode, vendor_err, byte_len, qp_num, wc_flags,
        __bindgen_anon_1 = imm_data_invalidated_rkey_union
    }
    ibv_qp { qp_num, state }
    ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
    ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type, sq_sig_all }
    ibv_qp_attr {
        qp_state, path_mtu, rq_psn, sq_psn, dest_qp_num, qp_access_flags, ah_attr, pkey_index,
        max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt, rnr_retry
    }
    ibv_ah_attr { grh, dlid, sl, is_global, port_num }
    ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class }
    ibv_sge { addr, length, lkey }
    ibv_send_wr {
        wr_id, next, sg_list, num_sge, opcode, send_flags, wr,
        __bindgen_anon_1 = imm_data_invalidated_rkey_union
    }
    ibv_recv_wr { wr_id, next, sg_list, num_sge }
    rdma_event_channel { fd }
    rdma_cm_id { verbs, channel, qp, route, port_num }
    rdma_route { addr, num_paths }
    rdma_addr { __bindgen_anon_1 = src_addr_union, __bindgen_anon_2 = dst_addr_union, addr }
    rdma_cm_event { id, listen_id, event, status, param }
    rdma_conn_param {
        private_data, private_data_len, responder_resources, initiator_depth, flow_control,
        retry_count, rnr_retry_count, srq, qp_num
    }
}

/// Newer headers append fields that the exported `ibv_query_port` never fills, so the sizes may differ.
#[test]
fn ibv_port_attr() {
    macro_rules! offsets {
        ($attr:ty) => {
            offsets!($attr: state, max_mtu, active_mtu, gid_tbl_len, max_msg_sz, pkey_tbl_len, lid, link_layer)
        };
        ($attr:ty: $($field:ident),*) => { [$(offset_of!($attr, $field)),*] };
    }
    assert_eq!(
        offsets!(ours::ibv_port_attr),
        offsets!(rdma_sys::ibv_port_attr)
    );
}
