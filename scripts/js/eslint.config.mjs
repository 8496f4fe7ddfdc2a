import js from "@eslint/js";
import jsdoc from "eslint-plugin-jsdoc";
import globals from "globals";

export default [
  js.configs.recommended,
  {
    languageOptions: { globals: globals.browser },
    plugins: { jsdoc },
    rules: { eqeqeq: "error", "prefer-const": "error", "jsdoc/require-jsdoc": "error", "jsdoc/check-param-names": ["error", { disableMissingParamChecks: true }] },
  },
];
