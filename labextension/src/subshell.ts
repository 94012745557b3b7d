// A subshell of the kernel, on which requests need not wait for a running cell.
//
// There is one for each kernel and browser tab, and it is never deleted. ipykernel hands a comm's messages to the
// subshell that last happened to be named in what the comm sent, so a deletion can cut off any widget in the notebook.

import { type Kernel, KernelMessage } from "@jupyterlab/services";

type Info = KernelMessage.IInfoReply;
interface Subshells<Id> {
  subshell_id: Id;
}

const pending = new Map<string, Promise<string | null>>();

/** Null where the kernel has none. Throws a message for the user. */
export function findSubshell(kernel: Kernel.IKernelConnection): Promise<string | null> {
  const key = `${kernel.id} ${kernel.clientId}`;
  const found = pending.get(key) ?? findOrCreate(kernel).finally(() => pending.delete(key));
  pending.set(key, found);
  return found;
}

async function findOrCreate(kernel: Kernel.IKernelConnection): Promise<string | null> {
  // JupyterLab asks for `kernel.info` on the main shell. After a reload, it knows nothing until the running cell ends.
  const info = await Promise.race([kernel.info, control<Info>(kernel, "kernel_info_request")]);
  if (info.language_info.name !== "python") throw new Error("This notebook's kernel is not Python.");
  if (!info.supported_features?.includes("kernel subshells")) return null;
  const key = `dbgext:subshell:${kernel.id}`;
  const existing = await control<Subshells<string[]>>(kernel, "list_subshell_request");
  const earlier = existing.subshell_id.find((id) => id === sessionStorage.getItem(key));
  const id = earlier ?? (await control<Subshells<string>>(kernel, "create_subshell_request")).subshell_id;
  sessionStorage.setItem(key, id);
  return id;
}

async function control<Reply>(kernel: Kernel.IKernelConnection, msgType: string): Promise<Reply> {
  const options = { msgType, content: {}, channel: "control", session: kernel.clientId };
  const message = KernelMessage.createMessage(options as KernelMessage.IOptions<KernelMessage.IDebugRequestMsg>);
  return (await kernel.sendControlMessage(message, true).done).content as Reply;
}
