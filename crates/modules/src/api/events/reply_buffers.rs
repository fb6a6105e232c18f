//! Contexts that only collect replies, so that a module's threads can build the parts of one reply separately.

use super::ContextState;
use crate::prelude::*;

/// The module frees the result with `FreeThreadSafeContext`.
pub(super) extern "C" fn create_buffer(ctx: Option<&Context>) -> Option<Box<Context>> {
    let protocol = ctx?.with_reply(|buffer| buffer.reply.protocol)?;
    let buffer_ctx = Context::new(ctx?.module());
    buffer_ctx.reply.replace(ReplyTarget::Owned(ReplyBuffer::new(protocol)));
    buffer_ctx.events.set(ContextState { is_reply_buffer: true, ..ContextState::default() });
    Some(Box::new(buffer_ctx))
}

fn with_buffer<R>(buffer_ctx: Option<&Context>, edit: impl FnOnce(&mut ReplyBuffer) -> R) -> Option<R> {
    buffer_ctx.filter(|ctx| ctx.events.get().is_reply_buffer)?.with_reply(edit)
}

pub(super) extern "C" fn reset_buffer(buffer_ctx: Option<&Context>) -> c_int {
    to_status(with_buffer(buffer_ctx, |buffer| *buffer = ReplyBuffer::new(buffer.reply.protocol)).is_some())
}

pub(super) extern "C" fn move_replies(ctx: Option<&Context>, buffer_ctx: Option<&Context>) -> c_int {
    let Some(ctx) = ctx.filter(|&ctx| !buffer_ctx.is_some_and(|other| std::ptr::eq(ctx, other))) else {
        return ERR;
    };
    let is_moved = with_buffer(buffer_ctx, |source| ctx.with_reply(|target| target.append(source)));
    to_status(is_moved.flatten() == Some(true))
}
