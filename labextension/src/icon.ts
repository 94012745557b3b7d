import { LabIcon } from "@jupyterlab/ui-components";

// Four ranks, one of them odd. JupyterLab's bug icon belongs to its own debugger.
export const ranksIcon = new LabIcon({
  name: "dbgext:ranks",
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" width="16">
    <path class="jp-icon3" fill="#616161" d="M3 3h8v8H3zM13 3h8v8h-8zM3 13h8v8H3z"/>
    <circle cx="17" cy="17" r="4.4" fill="#d55e00"/>
  </svg>`,
});
