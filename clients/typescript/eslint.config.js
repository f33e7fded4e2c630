// Paths are from the repository's root, where .ci/check-web runs it.
import js from "@eslint/js";
import globals from "globals";
import typescript from "typescript-eslint";

export default typescript.config(
  { ignores: ["**/dist"] },
  js.configs.recommended,
  { languageOptions: { globals: globals.browser } },
  { files: ["clients/typescript/{test,bench}/**"], languageOptions: { globals: globals.node } },
  {
    files: ["**/*.ts"],
    extends: [typescript.configs.recommendedTypeChecked],
    languageOptions: {
      parserOptions: { projectService: true, tsconfigRootDir: import.meta.dirname },
    },
  },
);
