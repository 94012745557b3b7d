// Reaching dbgext in a kernel.

import { type Kernel, KernelMessage } from "@jupyterlab/services";
import type { JSONObject } from "@lumino/coreutils";
import { findSubshell } from "./subshell";

export const REGISTRATION = {
  code: "__import__('importlib').import_module('dbgext.panel').register()",
  silent: true,
  store_history: false,
  stop_on_error: false,
};

/** A kernel of the first release sends no beats. Each message from it stands for one that never falls due. */
export const SIGN_OF_LIFE = { has_data: true, age: 0, overdue_at: Number.POSITIVE_INFINITY, halt: null };
export const CONNECTION_LOST = { reason: "The connection to the kernel is lost.", remedy: "reconnect" } as const;

export function hasGone(status: Kernel.Status): boolean {
  return ["restarting", "autorestarting", "terminating", "dead"].includes(status);
}

/** JupyterLab gives up on a lost connection after a while. */
export function reconnectIfLost(kernel: Kernel.IKernelConnection | null): void {
  if (kernel && !kernel.isDisposed && kernel.connectionStatus !== "connected") kernel.reconnect().catch(() => null);
}

/** A comm that need not wait for a running cell, where the kernel has subshells. */
export class Channel<Incoming> {
  private comm: Kernel.IComm | null = null;
  private subshell: string | null = null;
  private hasLeft = false;

  constructor(
    readonly kernel: Kernel.IKernelConnection,
    private onMessage: (message: Incoming) => void,
    private onLoss: (isKernelGone: boolean) => void,
  ) {
    kernel.statusChanged.connect(this.onStatus, this);
    kernel.disposed.connect(this.onDisposal, this);
  }

  get isOpen(): boolean {
    return this.comm !== null;
  }

  /** Loads dbgext, and opens a new comm. Throws a message for the user. */
  async open(target: string, data: JSONObject, id?: string): Promise<void> {
    await this.connect(async () => {
      const { content } = (await this.post("execute_request", REGISTRATION)) as KernelMessage.IExecuteReplyMsg;
      if (content.status !== "ok") {
        const why = content.status === "error" ? content.evalue : "the request was aborted";
        throw new Error(`This kernel cannot load dbgext: ${why}. Install it in the kernel's environment.`);
      }
      this.listen(target, id);
      this.tell("comm_open", { target_name: target, data });
    });
  }

  /** Joins a comm that the kernel has, which runs no code there. If it has no such comm, that counts as its loss. */
  async join(id: string): Promise<void> {
    await this.connect(async () => {
      const { content } = (await this.post("comm_info_request", {})) as KernelMessage.ICommInfoReplyMsg;
      const target = content.status === "ok" ? content.comms[id]?.target_name : undefined;
      if (target?.startsWith("dbgext.")) this.listen(target, id);
      else this.lose(true);
    });
  }

  send(data: JSONObject): void {
    this.tell("comm_msg", { data });
  }

  /** Ends the kernel's side too. */
  close(): void {
    this.tell("comm_close", { data: {} });
    this.leave();
  }

  leave(): void {
    this.comm?.dispose();
    this.comm = null;
    this.hasLeft = true;
    this.kernel.statusChanged.disconnect(this.onStatus, this);
    this.kernel.disposed.disconnect(this.onDisposal, this);
  }

  private async connect(findComm: () => Promise<void>): Promise<void> {
    try {
      this.subshell = await findSubshell(this.kernel);
      await findComm();
    } catch (error) {
      if (this.hasLeft) return;
      this.leave();
      throw error;
    }
  }

  private listen(target: string, id?: string): void {
    if (this.hasLeft) return;
    this.comm = this.kernel.createComm(target, id);
    this.comm.onMsg = (message) => this.onMessage(message.content.data as Incoming);
    this.comm.onClose = () => this.lose(false);
  }

  /** A kernel that has gone is noticed by its status, so a failure here needs no report. */
  private tell(type: string, content: JSONObject): void {
    if (this.comm) this.post(type, { comm_id: this.comm.commId, ...content }).catch(() => null);
  }

  private async post(msgType: string, content: JSONObject): Promise<unknown> {
    const options = { msgType, content, channel: "shell", session: this.kernel.clientId, subshellId: this.subshell };
    const message = KernelMessage.createMessage(options as KernelMessage.IOptions<KernelMessage.IExecuteRequestMsg>);
    return this.kernel.sendShellMessage(message, msgType.endsWith("_request")).done;
  }

  private onStatus(_: unknown, status: Kernel.Status): void {
    if (hasGone(status)) this.lose(true);
  }

  private onDisposal(): void {
    this.lose(true);
  }

  private lose(isKernelGone: boolean): void {
    if (this.hasLeft) return;
    this.leave();
    this.onLoss(isKernelGone);
  }
}
