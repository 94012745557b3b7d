// Reaching dbgext/panel.py in a kernel.

import { type Kernel, KernelMessage } from "@jupyterlab/services";
import type { JSONObject } from "@lumino/coreutils";

export const REGISTRATION = {
  code: "__import__('importlib').import_module('dbgext.panel').register()",
  silent: true,
  store_history: false,
  stop_on_error: false,
};

export function hasGone(status: Kernel.Status): boolean {
  return ["restarting", "autorestarting", "terminating", "dead"].includes(status);
}

/** A comm on a subshell of its own, where the kernel has those, so that it need not wait for a running cell. */
export class Channel<Incoming> {
  private comm: Kernel.IComm | null = null;
  private subshell: string | null = null;
  private isClosed = false;

  constructor(
    readonly kernel: Kernel.IKernelConnection,
    private onMessage: (message: Incoming) => void,
    private onLoss: () => void,
  ) {
    kernel.statusChanged.connect(this.onStatus, this);
    kernel.disposed.connect(this.onDisposal, this);
  }

  get isOpen(): boolean {
    return this.comm !== null;
  }

  /** Throws a message for the user. */
  async open(target: string, data: JSONObject): Promise<void> {
    const { kernel } = this;
    try {
      if ((await kernel.info).language_info.name !== "python") throw new Error("This notebook's kernel is not Python.");
      if (kernel.supportsSubshells) this.subshell = (await kernel.requestCreateSubshell({}).done).content.subshell_id;
      const { content } = (await this.post("execute_request", REGISTRATION)) as KernelMessage.IExecuteReplyMsg;
      if (content.status !== "ok") {
        const why = content.status === "error" ? content.evalue : "the request was aborted";
        throw new Error(`This kernel cannot load dbgext: ${why}. Install it in the kernel's environment.`);
      }
    } catch (error) {
      if (this.isClosed) return;
      this.close();
      throw error;
    }
    if (this.isClosed) return this.close();
    this.comm = kernel.createComm(target);
    this.comm.onMsg = (message) => this.onMessage(message.content.data as Incoming);
    this.comm.onClose = () => {
      this.comm = null;
      this.lose();
    };
    this.tell("comm_open", { target_name: target, data });
  }

  send(data: JSONObject): void {
    this.tell("comm_msg", { data });
  }

  close(): void {
    const { kernel, subshell } = this;
    const closing = this.tell("comm_close", { data: {} });
    if (subshell) closing.then(() => kernel.requestDeleteSubshell({ subshell_id: subshell }).done).catch(() => null);
    this.comm?.dispose();
    this.comm = this.subshell = null;
    this.isClosed = true;
    kernel.statusChanged.disconnect(this.onStatus, this);
    kernel.disposed.disconnect(this.onDisposal, this);
  }

  /** A kernel that has gone is noticed by its status, so a failure here needs no report. */
  private async tell(type: string, content: JSONObject): Promise<void> {
    if (this.comm) await this.post(type, { comm_id: this.comm.commId, ...content }).catch(() => null);
  }

  private async post(msgType: string, content: JSONObject): Promise<unknown> {
    const options = { msgType, content, channel: "shell", session: this.kernel.clientId, subshellId: this.subshell };
    const message = KernelMessage.createMessage(options as KernelMessage.IOptions<KernelMessage.IExecuteRequestMsg>);
    return this.kernel.sendShellMessage(message, msgType === "execute_request").done;
  }

  private onStatus(_: unknown, status: Kernel.Status): void {
    if (hasGone(status)) this.onDisposal();
  }

  private onDisposal(): void {
    this.comm = this.subshell = null;
    this.lose();
  }

  private lose(): void {
    this.close();
    this.onLoss();
  }
}
